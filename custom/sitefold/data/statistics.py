"""The server's side of `sitefold stats`: pooling the sites' figures, and statistics.json. No torch or polars here."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from sitefold.data.names import folded
from sitefold.errors import InputError
from sitefold.files import read_json
from sitefold.protocol.summaries import Edges, Figures, Role, Totals

FORMAT = 1
MOST_VALUES = 12  # a column of numbers with no more is counted value by value
Moments = tuple[int, float, float]  # samples, mean and deviation
_REACH = 3  # deviations from the mean, on either side
_BINS = 16  # at most, over that range


def key_of(figures: Figures) -> str:
    """The key that names the same column at every site."""
    return f"{figures.role} {folded(figures.name)}"


class Compared(BaseModel):
    """One column's figures at each site, with the edges of their histograms."""

    name: str
    role: Role
    edges: Edges | None = None
    sites: dict[str, Figures] = {}


class Statistics(BaseModel):
    """The contents of statistics.json."""

    format: int = FORMAT
    job: str
    time: str
    sites: dict[str, Totals]
    missed: dict[str, str] = {}
    columns: list[Compared]

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate(read_json(file, FORMAT))
        except ValidationError as error:
            raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}. Run `sitefold stats` again.") from None


def decimals(deviation: float) -> int:
    """The decimals that a mean and its deviation keep: steps of a twentieth to a two-hundredth of the deviation."""
    return -math.floor(math.log10(deviation) - math.log10(20))


def side_by_side(by_site: Mapping[str, list[Figures]], totals: Mapping[str, Totals]) -> dict[str, Compared]:
    """Match the sites' figures by column, the targets first, and choose the edges of histograms."""
    columns: dict[str, Compared] = {}
    for site, own in by_site.items():
        for figures in own:
            columns.setdefault(key_of(figures), Compared(name=figures.name, role=figures.role)).sites[site] = figures
            if values := _values(figures):
                _, figures.mean, figures.deviation = pooled((count, value, 0.0) for value, count in values)
    for column in columns.values():
        distinct = {value for figures in column.sites.values() for value, _ in figures.counts}
        continuous = any(figures.mean is not None and not figures.counts for figures in column.sites.values())
        if (continuous or len(distinct) > MOST_VALUES) and (moments := overall(column, totals)) and moments[2]:
            column.edges = _edges(*moments[1:])
            for figures in filter(_values, column.sites.values()):
                figures.histogram = [0] * (len(column.edges) + 1)
                for value, count in _values(figures):
                    figures.histogram[bisect_right(column.edges, value)] += count
    return dict(sorted(columns.items(), key=lambda item: item[1].role != "target"))


def overall(column: Compared, totals: Mapping[str, Totals]) -> Moments | None:
    """A column's count, mean and deviation, over the sites that send a mean."""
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
    """Pool moments, around the first mean, so that large means cost no digits and equal ones leave no deviation."""
    parts = list(parts)
    total, origin = sum(count for count, _, _ in parts), parts[0][1]
    shift = sum(count * (mean - origin) for count, mean, _ in parts) / total
    squares = sum(count * (deviation**2 + (mean - origin - shift) ** 2) for count, mean, deviation in parts)
    return total, origin + shift, math.sqrt(squares / total)


def _edges(mean: float, deviation: float) -> list[float]:
    """Round numbers, from figures that every site has already sent: no minimum or maximum is asked for."""
    least = 2 * _REACH * deviation / _BINS
    exponent = math.floor(math.log10(least))
    step = next(factor * 10.0**exponent for factor in (1, 2, 2.5, 5, 10) if factor * 10.0**exponent >= least)
    middle, reach = round(mean / step), math.ceil(_REACH * deviation / step)
    return sorted({round(index * step, 1 - exponent) for index in range(middle - reach, middle + reach + 1)})
