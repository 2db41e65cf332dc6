"""The built-in metrics, in the order in which they are shown."""

from collections.abc import Iterable, Mapping
from typing import Any

from sitefold.metrics.base import Loss, Metric
from sitefold.metrics.by_class import F1, Accuracy, BalancedAccuracy, Dice, IoU, Sensitivity, Specificity
from sitefold.metrics.errors import R2, MeanAbsoluteError, Perplexity, RootMeanSquaredError, Tokens
from sitefold.metrics.ranking import Auc, Concordance

METRICS: dict[str, Metric] = {
    "accuracy": Accuracy(),
    "auc": Auc(),
    "balanced_accuracy": BalancedAccuracy(),
    "f1": F1(),
    "sensitivity": Sensitivity(),
    "specificity": Specificity(),
    "dice": Dice(),
    "iou": IoU(),
    "c_index": Concordance(),
    "mae": MeanAbsoluteError(),
    "rmse": RootMeanSquaredError(),
    "r2": R2(),
    "perplexity": Perplexity(),
    "loss": Loss(),
    "tokens": Tokens(),
}
ABOUT_THE_POSITIVE = ("sensitivity", "specificity", "f1")  # with two classes
MEAN_OF = "weighted_mean_of"  # beside overall figures: for each that is not pooled, the sites whose mean it is
NOT_METRICS = ("samples", "sites", "round", MEAN_OF)


def metric_named(name: str) -> Metric:
    return METRICS.get(name) or Metric()


def metric_names(figures: Iterable[Mapping[str, Any] | None]) -> list[str]:
    """Every metric in any of these: the built-in ones, then the user's own."""
    names = dict.fromkeys(name for one in figures for name in one or {} if name not in NOT_METRICS)
    return [name for name in METRICS if name in names] + [name for name in names if name not in METRICS]
