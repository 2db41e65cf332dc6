"""`model.best_by`: the metric that decides which model is best."""

from collections.abc import Collection
from typing import NamedTuple

from sitefold.errors import InputError
from sitefold.metrics.catalog import METRICS, metric_named

_DIRECTIONS = {"max": 1, "min": -1}


class Criterion(NamedTuple):
    """The loss breaks ties, and decides where this metric is absent."""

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
