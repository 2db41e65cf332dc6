"""The share of samples whose highest score is their class's."""

from typing import TYPE_CHECKING

from sitefold.metrics.base import Interval, Metric, State, wilson

if TYPE_CHECKING:
    from torch import Tensor


class Accuracy(Metric):
    tasks = decides = ("classify",)
    direction = 1
    percent = True

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        state = labels.new_empty(2)
        state[0], state[1] = (scores.argmax(1) == labels).sum(), (labels >= 0).sum()  # a negative one is no label
        return state

    def interval(self, state: State) -> Interval | None:
        return wilson(*state)


def are_classes(scores: "Tensor", labels: "Tensor") -> bool:
    return not labels.is_floating_point() and labels.ndim == 1 and scores.ndim == 2 and scores.shape[1] > 1
