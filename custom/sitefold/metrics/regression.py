"""Metrics of a model's errors: a regression's, and a language model's perplexity."""

import math
from itertools import zip_longest
from typing import TYPE_CHECKING

from sitefold.metrics import Interval, Metric, State, Z, mean, rows
from sitefold.plugins import Target

if TYPE_CHECKING:
    from torch import Tensor

_MOST_TARGETS = 1000  # more are a picture, whose pixels have no r2 of their own
_LARGEST_EXPONENT = 700


class Loss(Metric):
    """The task's loss, which is summed with the job's own metrics."""

    direction = -1


class MeanAbsoluteError(Metric):
    """The mean absolute error. The state is the sum of the samples' errors, their count, and the sum of squares."""

    targets = (Target.VALUES,)
    direction, size, shows_labels = -1, 3, False
    power = 1

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        import torch

        errors = (_columns(scores, labels) - _columns(labels, labels)).abs().pow(self.power).mean(1)
        return torch.stack([errors, torch.ones_like(errors), errors.square()]).sum(1)

    def interval(self, state: State) -> Interval | None:
        total, count, squares = state
        if not (count > 1 and total > 0):
            return None
        # On the scale of logarithms, since errors are skewed and above zero.
        spread = math.sqrt(min(1.0, max(0.0, (squares * count / total / total - 1) / (count - 1))))
        return total / count * math.exp(-Z * spread), total / count * math.exp(Z * spread)


class RootMeanSquaredError(MeanAbsoluteError):
    """The root of the mean squared error."""

    brief = False
    power = 2

    def compute(self, state: State) -> float | None:
        return math.sqrt(abs(state[0] / state[1])) if state[1] else None

    def interval(self, state: State) -> Interval | None:
        squared = super().interval(state)
        return squared and (math.sqrt(squared[0]), math.sqrt(squared[1]))


class R2(Metric):
    """R squared. A target's state is the count, the mean, and the sums of squares about that and the predictions."""

    targets = (Target.VALUES,)
    direction = 1

    def applies(self, scores: "Tensor", labels: "Tensor") -> bool:
        return labels[0].numel() <= _MOST_TARGETS

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        import torch

        predicted, true = _columns(scores, labels), _columns(labels, labels)
        centre = true.mean(0)
        squares = [(true - other).square().sum(0) for other in (centre, predicted)]
        return torch.stack([torch.full_like(centre, len(true)), centre, *squares], 1).flatten()

    def is_state(self, state: State) -> bool:
        return len(state) % 4 == 0 and all(count > 0 for count in state[::4])

    def merge(self, first: State, second: State) -> State:
        """Merge two states by Chan's rule: plain sums of squares would cancel where the mean is large."""
        merged = []
        for one, other in zip_longest(rows(first, 4), rows(second, 4), fillvalue=[0.0] * 4):
            count, shift = one[0] + other[0], other[1] - one[1]
            between = shift * shift * one[0] * other[0] / count
            merged += [count, one[1] + shift * other[0] / count, one[2] + other[2] + between, one[3] + other[3]]
        return merged

    def compute(self, state: State) -> float | None:
        return mean([1 - missed / spread for _, _, spread, missed in rows(state, 4) if spread])


def _columns(values: "Tensor", labels: "Tensor") -> "Tensor":
    return values.double().reshape(len(labels), -1)


class Perplexity(Metric):
    """A language model's perplexity. It takes the summed loss of a batch's predicted tokens, and their count."""

    targets = (Target.TOKENS,)
    direction, shows_labels = -1, False

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        import torch

        return torch.stack([scores, labels.to(scores)])

    def compute(self, state: State) -> float | None:
        loss = super().compute(state)
        if loss is None:
            return None
        return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)


class Tokens(Metric):
    """How many tokens were scored."""

    targets = (Target.TOKENS,)
    brief, is_count, size, shows_labels = False, True, 1, False

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        return labels.reshape(1)

    def compute(self, state: State) -> float | None:
        return int(state[0]) if math.isfinite(state[0]) else None
