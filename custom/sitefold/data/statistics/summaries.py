"""One column's figures, within the rule of ten.

A count that may not be told is not left out, where the total would give it away, but added to a larger one. Every
figure of a column is then taken from the same changed values, so that none can be set against another.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sitefold.data.disclosure import Disclosure, Mask, Numbers
from sitefold.data.splits import Indices
from sitefold.data.statistics.figures import MOST_NAMED, MOST_VALUES, Figures, Role, decimals
from sitefold.messages import LONGEST_NAME

_SOLVABLE = 6  # the counts of so few rare values could be worked out from a mean and a deviation
_ROUND_TO = 5


@dataclass(frozen=True)
class Summary:
    figures: Figures
    told: Numbers | None = None  # for each row, the value behind the mean; NaN if it counts as missing


def of_categories(name: str, role: Role, codes: Indices, levels: Sequence[str | float], rule: Disclosure) -> Figures:
    """`codes` index `levels`, and are negative where the value is missing."""
    missing = codes < 0
    figures = Figures(name=name, role=role, kind="text", missing=_missing(missing, rule))
    if not rule.allows(~missing):
        return figures
    named = [code for code in rule.common(codes).tolist() if len(str(levels[code])) <= LONGEST_NAME][:MOST_NAMED]
    rest, sizes = ~missing & ~np.isin(codes, named), np.bincount(codes[~missing])
    counts = {levels[code]: int(sizes[code]) for code in named}
    figures.other = int(rest.sum()) * rule.allows(rest)
    untold = len(codes) - sum(counts.values()) - figures.other - (figures.missing or 0)
    if named:
        counts[levels[named[0]]] += untold
    else:
        figures.other += untold
    figures.counts = sorted(counts.items())
    return figures


def of_presence(name: str, kind: str, missing: Mask, rule: Disclosure) -> Figures:
    """For dates and identifiers, whose values are nobody else's business."""
    return Figures.model_validate({"name": name, "kind": kind, "missing": _missing(missing, rule)})


def of_numbers(name: str, role: Role, values: Numbers, rule: Disclosure) -> Summary:
    missing = np.isnan(values)
    levels, places = np.unique(values[~missing] + 0.0, return_inverse=True)  # -0.0 becomes 0.0
    codes = np.full(len(values), -1)
    codes[~missing] = places
    common = levels[np.sort(rule.common(codes))]
    rare = len(levels) - len(common)
    # Where the rare values are many patients' together, a count of "other" would leave no mean to tell.
    is_scale = len(levels) > _SOLVABLE and len(common) > 2 and rule.allows(~missing & ~np.isin(values, common))
    if rare <= _SOLVABLE and len(common) <= MOST_VALUES and not is_scale:
        return Summary(of_categories(name, role, codes, levels.tolist(), rule).model_copy(update={"kind": "numbers"}))
    if rare <= _SOLVABLE:
        values = np.where(missing, np.nan, common[np.searchsorted((common[:-1] + common[1:]) / 2, values)])
    figures = Figures(name=name, role=role, kind="numbers", missing=_missing(missing, rule))
    if (summable := rule.summable(values)) is None:
        return Summary(figures)
    offsets = summable - summable[0]
    mean, deviation = float(summable[0] + offsets.mean()), float(offsets.std())
    # With all its digits, a mean is an equation for the few patients whom a histogram does not place.
    figures.mean, figures.deviation = (round(x, decimals(deviation)) if deviation else x for x in (mean, deviation))
    told = np.full(len(values), np.nan)
    told[~missing if figures.missing else slice(None)] = summable
    return Summary(figures, told)


def _missing(missing: Mask, rule: Disclosure) -> int | None:
    if rule.allows(~missing):
        return int(missing.sum()) * rule.allows(missing)
    return len(missing) if rule.allows(missing) else None


def round_alternatives(flags: Sequence[tuple[Figures, Mask]], fewest: int) -> None:
    """Columns of 0 and 1 that are never 1 together may spell one category out: those told would give the rest away."""
    ones = np.array([mask for _, mask in flags], np.float32)
    occur = ones.any(axis=-1)
    for (figures, _), own in zip(flags, ones, strict=True):
        if len(figures.counts) == 2 and (occur & (ones @ own == 0)).any():
            (scarcer, count), (commoner, rest) = sorted(figures.counts, key=lambda cell: cell[1])
            rounded = min(max(_ROUND_TO * round(count / _ROUND_TO), fewest), count + rest - fewest)
            figures.counts, figures.rounded = sorted([(scarcer, rounded), (commoner, count + rest - rounded)]), True


def histogram(summary: Summary, edges: Sequence[float], rule: Disclosure) -> list[int]:
    """The patients of a bin that has too few move inwards, until they are enough."""
    assert summary.told is not None
    present = ~np.isnan(summary.told)
    bins = np.where(present, np.searchsorted(edges, summary.told, side="right"), -1)
    middle = int(np.searchsorted(edges, summary.figures.mean or 0, side="right"))
    for start, step in ((0, 1), (len(edges), -1)):
        for place in range(start, middle, step):
            if not rule.allows(inside := bins == place):
                bins[inside] = place + step
    if not rule.allows(inside := bins == middle):
        bins[inside] = min(np.unique(bins[present & ~inside]), key=lambda place: abs(place - middle))
    return list(np.bincount(bins[present], minlength=len(edges) + 1).tolist())
