"""The built-in metrics, in the order in which they are shown, and the one that chooses the best model."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from sitefold.errors import InputError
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
NOISED_BY = "noised_by"  # beside a figure under [privacy]: the standard deviation of its noise
NOT_METRICS = ("samples", "sites", "round", MEAN_OF, NOISED_BY)
_DIRECTIONS = {"max": 1, "min": -1}


def metric_named(name: str) -> Metric:
    return METRICS.get(name) or Metric()


def metric_names(figures: Iterable[Mapping[str, Any] | None]) -> list[str]:
    """Every metric in any of these: the built-in ones, then the user's own."""
    names = dict.fromkeys(name for one in figures for name in one or {} if name not in NOT_METRICS)
    return [name for name in METRICS if name in names] + [name for name in names if name not in METRICS]


class Criterion(NamedTuple):
    """`model.best_by`: the metric that decides which model is best. The loss breaks ties, and stands in for it."""

    name: str
    direction: int

    @classmethod
    def of(cls, best_by: str | None, task: str | None) -> "Criterion":
        usual = (name for name, metric in METRICS.items() if (task or "classify") in metric.decides)
        prefix, _, name = (given := best_by or next(usual, "loss")).partition(":")
        return cls(name, _DIRECTIONS[prefix]) if prefix in _DIRECTIONS else cls(given, metric_named(given).direction)

    def __str__(self) -> str:
        """As `model.best_by` takes it."""
        is_usual = self.direction == metric_named(self.name).direction
        return self.name if is_usual else f"{'max' if self.direction > 0 else 'min'}:{self.name}"


def check_best_by(best_by: str | None, built_in: Collection[str], own: Collection[str] | None) -> None:
    """`own` is None where the user has metrics whose names are not known yet."""
    name, direction = Criterion.of(best_by, None)
    is_own = direction and (own is None or name in own)
    if not best_by or is_own or (name in built_in and 0 != direction == METRICS[name].direction):
        return
    valid = [*built_in, *(f"max:{one} or min:{one}" for one in (["YOUR_OWN"] if own is None else own))]
    raise InputError(f'model.best_by = "{best_by}" is not a metric of this job. Give one of: {", ".join(valid)}.')


def built_in_for(task: str | None) -> list[str]:
    fitting = (name for name, metric in METRICS.items() if not task or not metric.tasks or task in metric.tasks)
    return [name for name in fitting if not METRICS[name].is_count]
