"""All that one site tells of its samples, training and test together, within the rule of ten.

A count that may not be told is not left out, where the total would give it away, but added to a larger one. Every
figure of a column is then taken from the same changed values, so that none can be set against another.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sitefold.config.declarations import named_target
from sitefold.config.schema import Settings, Share
from sitefold.data.disclosure import Disclosure, Mask, Numbers
from sitefold.data.source import open_source
from sitefold.data.splits import Indices
from sitefold.data.statistics import MOST_VALUES, decimals, key_of
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import LONGEST_NAME, MOST_NAMED, Figures, Role, Totals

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


class SiteStatistics:
    def __init__(
        self,
        settings: Settings,
        share: Share,
        site_index: int,
        site_count: int,
        fewest: int = 0,
        own_group: bool = False,
    ) -> None:
        self._settings = settings
        self._summaries: list[Summary] = []
        self._flags: list[tuple[Figures, Mask]] = []
        self.totals = Totals(withheld="forbidden")
        if not share.statistics or settings.privacy:
            return
        source = open_source(settings.data, settings.seed, model=settings.model).guard(fewest, own_group)
        self._loaded = loaded = source.loaded
        self._names_classes = share.class_counts and source.may_name_classes
        train, test = source.rows(loaded.summary, site_index, site_count)
        self._rows = np.concatenate([train, test])
        self._rule = rule = source.rule_for(share, self._rows)
        self.totals = Totals(withheld=None if rule.allows() else "too few", fewest_patients=share.fewest_patients)
        if not rule.allows():
            return
        is_test = np.arange(len(self._rows)) >= len(train)
        self.totals.samples = len(self._rows)
        self.totals.patients = None if rule.one_row_each else int(rule.patients.max()) + 1
        self.totals.test_samples = len(test) if rule.allows(is_test) and rule.allows(~is_test) else None
        self._summaries = [*self._targets(), *(self._features() if loaded.preprocessor else ())]
        round_alternatives(self._flags, share.fewest_patients)

    @property
    def columns(self) -> list[Figures]:
        return [summary.figures for summary in self._summaries]

    def histograms(self, edges: Mapping[str, Sequence[float]]) -> dict[str, list[int]]:
        return {
            key: histogram(summary, sorted(edges[key]), self._rule)
            for summary in self._summaries
            if summary.told is not None and (key := key_of(summary.figures)) in edges
        }

    def _features(self) -> Iterator[Summary]:
        from sitefold.data.tables.patients import is_named_as_identifier

        table: Any = self._loaded.preprocessor
        for column in getattr(table, "features", ()):
            values = column.values[self._rows]
            is_withheld = column.name in table.left_out or is_named_as_identifier(column.name)
            if column.fault and not is_withheld:
                raise InputError(column.fault)
            if column.kind == "dates" or is_withheld:
                yield Summary(of_presence(column.name, column.kind, column.missing(self._rows), self._rule))
            elif column.kind == "text":
                yield Summary(of_categories(column.name, "feature", values, column.levels, self._rule))
            else:
                yield self._numbers(column.name, "feature", values)

    def _targets(self) -> Iterator[Summary]:
        data, own, pool = self._settings.data, self._loaded.summary, self._loaded.pool
        form = own.task or named_target(self._settings.model)
        named = data.target if isinstance(data.target, list) else [data.target] if data.target else []
        if form in (None, Target.CLASS) and (classes := pool.class_labels()) is not None:
            if self._shares_classes():
                names = own.classes or [str(label) for label in range(own.outputs)]
                title = named[0] if len(named) == 1 else "class"
                yield Summary(of_categories(title, "target", classes.numpy()[self._rows], names, self._rule))
            return
        stored = getattr(pool, "labels", None)  # masks, and a user's own loader, have theirs only batch by batch
        if stored is None or stored.ndim > 2:
            return
        columns = stored.numpy().reshape(len(stored), -1)[self._rows].astype(np.float64).T
        if form == Target.EVENT:
            yield self._numbers(data.time or "time", "target", columns[0])
            if self._shares_classes():
                yield self._numbers(data.event or "event", "target", columns[1])
        elif form == Target.FLAGS:
            for number, flags in enumerate(columns if self._shares_classes() else ()):
                name = own.classes[number] if own.classes else str(number)
                summary = self._numbers(name, "target", np.where(flags < 0, np.nan, flags))
                if self._rule.allows(flags == 1):  # else its name is a rare category's
                    yield summary
        elif form in (None, Target.VALUES):
            numbered = ["target"] if len(columns) == 1 else [f"target {n + 1}" for n in range(len(columns))]
            for name, values in zip(named if len(named) == len(columns) else numbered, columns, strict=True):
                yield self._numbers(name, "target", values)

    def _shares_classes(self) -> bool:
        self.totals.withholds_classes = not self._names_classes
        return self._names_classes

    def _numbers(self, name: str, role: Role, values: Numbers) -> Summary:
        summary = of_numbers(name, role, values, self._rule)
        if np.all((values == 0) | (values == 1) | np.isnan(values)):
            self._flags.append((summary.figures, values == 1))
        return summary
