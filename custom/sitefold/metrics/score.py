"""A model's score on some samples, in a form that adds up exactly over ranks and sites and is divided once."""

import math
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from sitefold.metrics.catalog import METRICS

MOST_SAMPLES = 10**12  # at one site, even of tokens
Amount = Annotated[int, Field(ge=0, le=MOST_SAMPLES)]


class Score(BaseModel):
    samples: Amount = 0
    sums: dict[str, float] = {}  # of the loss and the user's own metrics
    weights: dict[str, float] = {}  # what a sum is divided by, where that is not `samples`
    states: dict[str, list[float]] = {}  # of the built-in metrics

    @field_validator("states")
    @classmethod
    def _known(cls, states: dict[str, list[float]]) -> dict[str, list[float]]:
        if any(name not in METRICS or len(state) != METRICS[name].size for name, state in states.items()):
            raise ValueError("it holds a metric that the server does not know")
        return states

    @classmethod
    def total(cls, scores: Iterable["Score"]) -> "Score":
        total = cls()
        for score in scores:
            total.samples += score.samples
            for name, value in score.sums.items():
                total.sums[name] = total.sums.get(name, 0.0) + value
                total.weights[name] = total.weights.get(name, 0.0) + score.weights.get(name, score.samples)
            for name, state in score.states.items():
                total.states[name] = METRICS[name].merge(total.states[name], state) if name in total.states else state
        return total

    def figures(self) -> dict[str, Any] | None:
        """An undefined metric is absent, and one that is not finite is None."""
        if not self.samples:
            return None
        values = {name: METRICS[name].compute(state) for name, state in self.states.items()}
        values |= {
            name: s / weight for name, s in self.sums.items() if (weight := self.weights.get(name, self.samples))
        }
        return {name: finite(value) for name, value in values.items() if value is not None} | {"samples": self.samples}


def finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
