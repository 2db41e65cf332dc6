"""The server's half: the sites' figures column by column, and bins that fit them all. No torch or polars here."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping

from sitefold.data.statistics.figures import MOST_VALUES, Compared, Figures, Totals

Moments = tuple[int, float, float]  # samples, mean and deviation
_REACH = 3  # deviations from the mean, on either side
_BINS = 16  # at most, over that range


def side_by_side(told: Mapping[str, list[Figures]], totals: Mapping[str, Totals]) -> dict[str, Compared]:
    """By `Figures.key`, the targets first."""
    columns: dict[str, Compared] = {}
    for site, own in told.items():
        for figures in own:
            columns.setdefault(figures.key, Compared(name=figures.name, role=figures.role)).sites[site] = figures
            if values := _values(figures):
                _, figures.mean, figures.deviation = pooled((count, value, 0.0) for value, count in values)
    for column in columns.values():
        values_told = {value for figures in column.sites.values() for value, _ in figures.counts}
        continuous = any(figures.mean is not None and not figures.counts for figures in column.sites.values())
        if (continuous or len(values_told) > MOST_VALUES) and (moments := overall(column, totals)) and moments[2]:
            column.edges = _edges(*moments[1:])
            for figures in filter(_values, column.sites.values()):
                figures.histogram = [0] * (len(column.edges) + 1)
                for value, count in _values(figures):
                    figures.histogram[bisect_right(column.edges, value)] += count
    return dict(sorted(columns.items(), key=lambda item: item[1].role != "target"))


def overall(column: Compared, totals: Mapping[str, Totals]) -> Moments | None:
    """Over the sites that tell a mean."""
    parts = [
        (count, figures.mean, figures.deviation or 0.0)
        for site, figures in column.sites.items()
        if figures.mean is not None and (count := (totals[site].samples or 0) - (figures.missing or 0)) > 0
    ]
    return pooled(parts) if parts else None


def _values(figures: Figures) -> list[tuple[float, int]]:
    """Each number with its count, where those are all."""
    return [] if figures.other else [(value, n) for value, n in figures.counts if n and not isinstance(value, str)]


def pooled(parts: Iterable[Moments]) -> Moments:
    """Around the first mean, so that large means cost no digits and equal ones leave no deviation."""
    parts = list(parts)
    total, origin = sum(count for count, _, _ in parts), parts[0][1]
    shift = sum(count * (mean - origin) for count, mean, _ in parts) / total
    squares = sum(count * (deviation**2 + (mean - origin - shift) ** 2) for count, mean, deviation in parts)
    return total, origin + shift, math.sqrt(squares / total)


def _edges(mean: float, deviation: float) -> list[float]:
    """Round numbers, from figures that every site has already told: no minimum or maximum is asked for."""
    least = 2 * _REACH * deviation / _BINS
    exponent = math.floor(math.log10(least))
    step = next(factor * 10.0**exponent for factor in (1, 2, 2.5, 5, 10) if factor * 10.0**exponent >= least)
    middle, reach = round(mean / step), math.ceil(_REACH * deviation / step)
    return sorted({round(index * step, 1 - exponent) for index in range(middle - reach, middle + reach + 1)})
