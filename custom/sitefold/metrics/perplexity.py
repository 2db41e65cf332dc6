"""Of a language model. Both take the summed loss of a batch's predicted tokens, and their count."""

import math
from typing import TYPE_CHECKING

from sitefold.metrics.base import Metric, State

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_EXPONENT = 700


class Perplexity(Metric):
    tasks = decides = ("generate",)
    direction = -1

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        state = scores.new_empty(2)
        state[0], state[1] = scores, labels
        return state

    def compute(self, state: State) -> float | None:
        loss = super().compute(state)
        return None if loss is None else math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)


class Tokens(Metric):
    tasks = ("generate",)
    brief, is_count, size = False, True, 1

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        return labels.reshape(1)

    def compute(self, state: State) -> float | None:
        return int(state[0]) if math.isfinite(state[0]) else None
