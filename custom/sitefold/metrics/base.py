"""What a metric is. Nothing in this package imports torch when it is loaded: the command line shows metrics too."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Metric:
    """A state that batches, ranks and sites merge, and that becomes a figure only at the end.

    As it stands, the state is a sum and a weight, and nobody knows which way is better.
    """

    tasks: tuple[str, ...] = ()  # those that report it
    direction = 0  # 1 where higher is better, -1 where lower is
    percent = False
    size = 2  # of the state

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor | None":
        """One batch's state; None where the metric does not apply to such scores and labels."""
        return None

    def merge(self, first: list[float], second: list[float]) -> list[float]:
        return [one + other for one, other in zip(first, second, strict=True)]

    def compute(self, state: list[float]) -> float | None:
        """None where the figure is undefined."""
        return state[0] / state[1] if state[1] else None


class Loss(Metric):
    direction = -1
