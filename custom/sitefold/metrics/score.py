"""A model's score on some samples, in a form that adds up exactly over ranks and sites and is divided once."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from sitefold.metrics.base import Interval
from sitefold.metrics.catalog import MEAN_OF, METRICS, NOISED_BY, metric_names

MOST_SAMPLES = 10**12  # at one site, even of tokens
Amount = Annotated[int, Field(ge=0, le=MOST_SAMPLES)]


class Score(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    samples: Amount = 0
    same_patient: Amount = 0  # ordered pairs of samples that are one patient's
    sums: dict[str, float] = {}  # of the loss and the user's own metrics
    weights: dict[str, float] = {}  # what a sum is divided by, where that is not `samples`
    states: dict[str, list[float]] = {}  # of the built-in metrics
    site_figures: dict[str, FiniteFloat] = {}  # of those whose state is not exact, or has stayed at the site
    noise: Annotated[FiniteFloat, Field(ge=0)] = 0.0  # with [privacy]: its deviation in the one sum, of patients

    @field_validator("states")
    @classmethod
    def _known(cls, states: dict[str, list[float]]) -> dict[str, list[float]]:
        if any(name not in METRICS or not METRICS[name].is_state(state) for name, state in states.items()):
            raise ValueError("it holds a metric that the server does not know")
        return states

    @classmethod
    def total(cls, scores: Iterable["Score"]) -> "Score":
        """Of batches or ranks. For sites, see `overall`."""
        total = cls()
        for score in scores:
            total.samples += score.samples
            total.same_patient += score.same_patient
            total.noise = math.hypot(total.noise, score.noise)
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
        states = {name: state for name, state in self.states.items() if name not in self.site_figures}
        values = {name: METRICS[name].compute(state) for name, state in states.items()} | self.site_figures
        values |= {
            name: s / weight for name, s in self.sums.items() if (weight := self.weights.get(name, self.samples))
        }
        values[NOISED_BY] = self.noise / self.samples or None
        return {name: finite(value) for name, value in values.items() if value is not None} | {"samples": self.samples}

    def intervals(self) -> dict[str, Interval]:
        """Of 95%, for the metrics that have one. They widen as if a patient's samples were all alike (Kish, 1965)."""
        found, stretch = {}, math.sqrt(1 + self.same_patient / max(self.samples, 1))
        for name, state in self.states.items():
            metric = METRICS[name]
            if (ends := metric.interval(state)) and all(map(math.isfinite, ends)):
                centre, highest = metric.compute(state) or 0.0, 1.0 if metric.direction > 0 else math.inf
                low, high = (centre + (end - centre) * stretch for end in ends)
                found[name] = max(low, 0.0), min(high, highest)
        return found

    def curves(self) -> dict[str, Any]:
        return {kind: one for name, state in self.states.items() for kind, one in METRICS[name].curves(state).items()}

    def without_states(self, dropped: Callable[[str], bool]) -> "Score":
        """Their figures stay."""
        if not (names := set(filter(dropped, self.states))):
            return self
        figures = {name: value for name, value in (self.figures() or {}).items() if name in names and value is not None}
        states = {name: state for name, state in self.states.items() if name not in names}
        return self.model_copy(update={"states": states, "site_figures": self.site_figures | figures})

    def slim(self) -> "Score":
        return self.without_states(lambda name: METRICS[name].bulky)

    def without_class_counts(self) -> "Score":
        score = self.without_states(lambda name: METRICS[name].shows_labels)
        telling = [name for name, state in self.states.items() if METRICS[name].gives_counts_away(state)]
        figures = {name: value for name, value in score.site_figures.items() if name not in telling}
        return score.model_copy(update={"site_figures": figures})


@dataclass(frozen=True)
class Evaluation:
    """A score, with the counts of the confusion matrix where they were asked for."""

    score: Score
    confusion: list[tuple[int, int, int]] | None = None  # true class, predicted class, count


def pooled(scores: Mapping[str, Score]) -> Score:
    """Of all sites' test data together, as far as every site has sent its state."""
    tested = [score for score in scores.values() if score.samples]
    if len(tested) == 1:
        return tested[0]
    total = Score.total(tested)
    total.states = {name: state for name, state in total.states.items() if all(name in one.states for one in tested)}
    return total


def overall(scores: Mapping[str, Score]) -> dict[str, Any] | None:
    """The pooled figures. One that cannot be pooled is the mean of the sites', by test samples, and is marked."""
    total = pooled(scores)
    if not (figures := total.figures()):
        return None
    by_site = {site: one for site, score in scores.items() if (one := score.figures())}
    means = {}
    for name in metric_names(by_site.values()):
        sites = [site for site, one in by_site.items() if one.get(name) is not None]
        if sites and name not in figures and name not in total.states:
            weighted = sum(by_site[site][name] * scores[site].samples for site in sites)
            figures[name], means[name] = finite(weighted / sum(scores[site].samples for site in sites)), sites
    return figures | ({MEAN_OF: means} if means else {})


def finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
