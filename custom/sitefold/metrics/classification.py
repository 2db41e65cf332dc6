"""Metrics of predicted classes: accuracy, F1, sensitivity, Dice and their kin."""

import math
from typing import TYPE_CHECKING

from sitefold.metrics import Interval, Metric, State, mean, rows, wilson
from sitefold.plugins import Target

if TYPE_CHECKING:
    from torch import Tensor


class Accuracy(Metric):
    """The share of samples whose highest score is their class's."""

    targets = (Target.CLASS,)
    direction, percent, shows_labels = 1, True, False

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        state = labels.new_empty(2)
        state[0], state[1] = (scores.argmax(1) == labels).sum(), (labels >= 0).sum()  # a negative one is no label
        return state

    def interval(self, state: State) -> Interval | None:
        return wilson(*state)


class _ByClass(Metric):
    """Its state is three counts for each class: its hits, how often it is true, and how often it is predicted."""

    direction = 1
    brief = False

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        import torch

        if labels.shape == scores.shape:
            true, predicted = labels > 0, (scores > 0) & (labels >= 0)
            return torch.stack([true & predicted, true, predicted], 2).sum(0).flatten()
        classes, true, predicted = scores.shape[1], labels.flatten().long(), scores.max(1).indices.flatten()
        counted = (true >= 0) & (true < classes)
        counts, ones = true.new_zeros(3, classes + 1), true.new_ones(1).expand_as(true)
        places = [(true, counted & (true == predicted)), (true, counted), (predicted, counted)]
        for row, (place, wanted) in zip(counts, places, strict=True):
            row.scatter_add_(0, place.where(wanted, classes), ones)  # bincount would make the host wait for a GPU
        return counts[:, :classes].T.flatten()

    def is_state(self, state: State) -> bool:
        return len(state) % 3 == 0 and all(0 <= count < math.inf for count in state)


class BalancedAccuracy(_ByClass):
    """The mean of the classes' recalls."""

    targets = (Target.CLASS,)
    percent = True

    def compute(self, state: State) -> float | None:
        recalls = [hits / true for hits, true, _ in rows(state, 3) if true]
        return mean(recalls) if len(recalls) > 1 else None

    def gives_counts_away(self, state: State) -> bool:
        return sum(map(bool, state[1::3])) == 2


class F1(_ByClass):
    """F1 of the positive class, or the mean over all classes or labels that are true or predicted anywhere."""

    targets = (Target.CLASS, Target.FLAGS)

    def applies(self, scores: "Tensor", labels: "Tensor") -> bool:
        return self.positive is not None or not _has_two_classes(scores, labels)

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        counts = super().update(scores, labels)
        return counts.view(2, 3)[self.positive] if _has_two_classes(scores, labels) else counts

    def compute(self, state: State) -> float | None:
        return mean(_f1_by_class(rows(state, 3))) if any(state[1::3]) else None

    def gives_counts_away(self, state: State) -> bool:
        return len(state) == 3


class Sensitivity(_ByClass):
    """The recall of the positive class. The state has the positive class second."""

    targets = (Target.CLASS,)
    percent = True
    recalled = 1

    def applies(self, scores: "Tensor", labels: "Tensor") -> bool:
        return self.positive is not None and _has_two_classes(scores, labels)

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        return super().update(scores, labels).roll(0 if self.positive else 3)

    def is_state(self, state: State) -> bool:
        return len(state) == 6 and super().is_state(state)

    def compute(self, state: State) -> float | None:
        return super().compute(rows(state, 3)[self.recalled])

    def gives_counts_away(self, state: State) -> bool:
        return True

    def interval(self, state: State) -> Interval | None:
        return wilson(*rows(state, 3)[self.recalled][:2])


class Specificity(Sensitivity):
    """The recall of the negative class."""

    recalled = 0


class Dice(_ByClass):
    """The Dice coefficient over all pixels, as the mean over the classes but the background."""

    targets = (Target.MASK,)
    brief = True

    def compute(self, state: State) -> float | None:
        return mean(_f1_by_class(rows(state, 3)[1:]))


class IoU(Dice):
    """Intersection over union, averaged as Dice is."""

    brief = False

    def compute(self, state: State) -> float | None:
        return mean([dice / (2 - dice) for dice in _f1_by_class(rows(state, 3)[1:])])


def _has_two_classes(scores: "Tensor", labels: "Tensor") -> bool:
    return labels.ndim == 1 and scores.shape[1] == 2


def _f1_by_class(counts: list[State]) -> list[float]:
    """F1, which is Dice, for each class that has one."""
    return [min(1.0, 2 * hits / (true + predicted)) for hits, true, predicted in counts if true + predicted]
