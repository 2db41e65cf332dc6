"""The final model's scores: at each site, over all of them, and at the worst."""

from dataclasses import dataclass
from statistics import fmean

from sitefold.data.positive import describe_positive, positive_class
from sitefold.metrics.best_by import Criterion
from sitefold.metrics.catalog import MEAN_OF, metric_named, metric_names
from sitefold.report import formats
from sitefold.report.records import Record, StoredRun, dig

_SMALL_TEST_SET = 1000
_MARK = "*"


@dataclass(frozen=True)
class ScoreTable:
    header: list[str]
    rows: list[list[str]]  # the sites in the order of `run.sites`, and then what sums them up
    intervals: dict[tuple[int, int], str]  # by row and column, for small test sets
    notes: list[str]


def criterion(result: Record) -> Criterion:
    return Criterion.of(result.get("best_by"), None)


def direction(result: Record, name: str) -> int:
    return by.direction if (by := criterion(result)).name == name else metric_named(name).direction


def headline_names(result: Record, score: Record | None) -> list[str]:
    """The few that fit a line."""
    return [name for name in metric_names([score]) if metric_named(name).brief or name == criterion(result).name]


def by_site(result: Record, name: str) -> dict[str, float]:
    values = {site: dig(facts, "score", name) for site, facts in (result.get("sites") or {}).items()}
    return {site: value for site, value in values.items() if value is not None}


def worst_site(result: Record, name: str) -> str | None:
    values, sign = by_site(result, name), direction(result, name)
    return min(values, key=lambda site: sign * values[site]) if sign and len(values) > 1 else None


def interval(result: Record, name: str, *whose: str) -> str | None:
    ends = dig(result, "intervals", *whose, name)
    return "–".join(formats.metric(name, end) for end in ends) if ends else None


def scored_on(result: Record) -> str:
    """What the samples are called that the run's scores are of."""
    return "validation" if dig(result, "settings", "data", "validation") else "test"


def positive_note(result: Record) -> str | None:
    """For two classes: which one is positive, or the line that would say so."""
    names, data = set(result.get("final") or ()), dig(result, "settings", "data") or {}
    classes = result.get("classes") or data.get("classes")
    if names & {"sensitivity", "specificity"} or (result.get("outputs") == 2 and names >= {"accuracy", "auc"}):
        if declared := data.get("positive"):
            return describe_positive([declared], 0)
        classes = classes if len(classes or ()) == 2 else None
        return describe_positive(classes, positive_class(classes, None, result.get("first_format", 1)))
    return describe_positive(classes, None) if "balanced_accuracy" in names and "f1" not in names else None


def best_note(result: Record) -> str | None:
    """How the best round was chosen. None where the best model is simply the last."""
    if not result.get("best") or (result.get("first_format", 1) >= 3 and not result.get("best_by")):
        return None
    data = "validation data" if result.get("first_format", 1) >= 3 else "these same samples, which flatters its score"
    return f"The best round, {result['best']['round']}, was chosen by {criterion(result).name} on {data}."


def score_table(run: StoredRun) -> ScoreTable:
    result = run.result
    means = dig(result, "final", MEAN_OF) or {}
    scores = [(site, dig(result, "sites", site, "score") or {}, ("sites", site)) for site in run.sites]
    if not (names := metric_names(score for _, score, _ in scores)):
        return ScoreTable([], [], {}, [])
    scored: list[tuple[str, Record, tuple[str, ...]]] = [*scores]
    if several := len(scores) > 1:
        scored.append(("all sites", result.get("final") or {}, ("final",)))
    rows = [[label, *(formats.metric(name, score.get(name)) for name in names)] for label, score, _ in scored]
    if several:
        rows[-1][1:] = [cell + _MARK * (name in means) for name, cell in zip(names, rows[-1][1:], strict=True)]
        values = {name: by_site(result, name) for name in names}
        plain = {name: fmean(one.values()) for name, one in values.items() if one}
        worst = {name: values[name][site] for name in names if (site := worst_site(result, name))}
        for label, figures in (("mean of sites", plain), ("worst site", worst)):
            rows.append([label, *(formats.metric(name, figures.get(name)) for name in names)])
    intervals = {
        (row, column): text
        for row, (_, score, whose) in enumerate(scored)
        for column, name in enumerate(names, 1)
        if score.get("samples", 0) < _SMALL_TEST_SET and (text := interval(result, name, *whose))
    }
    notes = list(filter(None, [positive_note(result), best_note(result)]))
    if means:
        notes.append(
            f"{_MARK} Not pooled, but the weighted mean of the sites that have it, by their samples"
            + ("." if dig(result, "settings", "train", "script") else ": not all share class counts.")
        )
    if any(score and name not in score for _, score, _ in scores for name in names):
        notes.append(f"{formats.UNKNOWN} Undefined on that site's data, as with one class only, or not shared.")
    return ScoreTable(["final model", *names], rows, intervals, notes)
