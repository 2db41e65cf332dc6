"""Results by class, and each site's mix of classes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sitefold.report.records import Record, StoredRun, dig

LABELLED_CLASSES = 24
MOST_COLUMNS = 100


@dataclass(frozen=True)
class ClassResult:
    name: str
    samples: int
    recall: float | None
    precision: float | None
    mistaken_for: str | None


@dataclass(frozen=True)
class Cell:
    row: int
    column: int
    count: int
    share: float  # of its row
    shade: float


@dataclass(frozen=True)
class Heatmap:
    rows: list[str]
    columns: list[str]
    cells: list[Cell]
    group: int  # classes in each column

    @property
    def labelled(self) -> bool:
        return len(self.columns) <= LABELLED_CLASSES


def class_results(result: Record) -> list[ClassResult]:
    """In class order; the weakest first where there are too many to take in at once."""
    counts = _confusion_counts(result)
    if not counts:
        return []
    names = _class_names(result, max(map(max, counts)) + 1)
    actual, predicted = Counter[int](), Counter[int]()
    commonest_mistake: dict[int, str] = {}
    for (true, guess), count in counts.most_common():
        actual[true] += count
        predicted[guess] += count
        if true != guess:
            commonest_mistake.setdefault(true, names[guess])
    results = [
        ClassResult(
            name,
            actual[index],
            counts[index, index] / actual[index] if actual[index] else None,
            counts[index, index] / predicted[index] if predicted[index] else None,
            commonest_mistake.get(index),
        )
        for index, name in enumerate(names)
    ]
    if len(results) > LABELLED_CLASSES:
        results.sort(key=lambda one: math.inf if one.recall is None else one.recall)
    return results


def confusion_map(result: Record) -> Heatmap | None:
    counts = _confusion_counts(result)
    if not counts:
        return None
    group, names = _grouped(_class_names(result, max(map(max, counts)) + 1))
    grouped = Counter[tuple[int, int]]()
    for (true, guess), count in counts.items():
        grouped[true // group, guess // group] += count
    return Heatmap(names, names, _cells(grouped), group)


def class_mix_map(run: StoredRun) -> Heatmap | None:
    mixes = {site: counts for site in run.sites if (counts := dig(run.result, "sites", site, "class_counts"))}
    if not mixes:
        return None
    group, names = _grouped(_class_names(run.result, max(map(len, mixes.values()))))
    grouped = Counter[tuple[int, int]]()
    for row, counts in enumerate(mixes.values()):
        for index, count in enumerate(counts):
            grouped[row, index // group] += count
    return Heatmap(list(mixes), names, _cells(+grouped), group)


def _confusion_counts(result: Record) -> Counter[tuple[int, int]]:
    counts = Counter[tuple[int, int]]()
    for true, guess, count in dig(result, "confusion", "counts") or []:
        counts[true, guess] += count
    return +counts


def _class_names(result: Record, at_least: int) -> list[str]:
    named = result.get("classes") or []
    return [*named, *map(str, range(len(named), max(at_least, result.get("outputs") or 0)))]


def _grouped(names: Sequence[str]) -> tuple[int, list[str]]:
    """Neighbouring classes share a column where each would be thinner than a few pixels."""
    group = math.ceil(len(names) / MOST_COLUMNS)
    parts = (names[start : start + group] for start in range(0, len(names), group))
    return group, [part[0] if len(part) == 1 else f"{part[0]} … {part[-1]}" for part in parts]


def _cells(counts: Mapping[tuple[int, int], int]) -> list[Cell]:
    totals = Counter[int]()
    for (row, _), count in counts.items():
        totals[row] += count
    shares = {place: count / totals[place[0]] for place, count in counts.items()}
    largest = max(shares.values(), default=1)
    # The power lifts small shares, so that rare mistakes show beside the diagonal.
    return [Cell(*place, counts[place], share, round((share / largest) ** 0.7, 2)) for place, share in shares.items()]
