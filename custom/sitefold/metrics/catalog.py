"""The built-in metrics. They are shown in this order, and the first that a run has decides its best model."""

from collections.abc import Iterable, Mapping
from typing import Any

from sitefold.metrics.accuracy import Accuracy
from sitefold.metrics.base import Loss, Metric

METRICS: dict[str, Metric] = {
    "accuracy": Accuracy(),
    "loss": Loss(),
}
NOT_METRICS = ("samples", "sites", "round")


def metric_named(name: str) -> Metric:
    return METRICS.get(name) or Metric()


def metric_names(figures: Iterable[Mapping[str, Any] | None]) -> list[str]:
    """Every metric in any of these: the built-in ones, then the user's own."""
    names = dict.fromkeys(name for one in figures for name in one or {} if name not in NOT_METRICS)
    return [name for name in METRICS if name in names] + [name for name in names if name not in METRICS]
