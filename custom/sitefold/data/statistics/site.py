"""All that one site tells of its samples, training and test together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sitefold.data.disclosure import Disclosure, Mask, Numbers
from sitefold.data.source import open_source
from sitefold.data.statistics import summaries
from sitefold.data.statistics.figures import Figures, Role, Totals
from sitefold.data.statistics.summaries import Summary
from sitefold.errors import InputError
from sitefold.settings.schema import Settings, Share


class SiteStatistics:
    def __init__(self, settings: Settings, share: Share, site_index: int, site_count: int) -> None:
        self._settings, self._share = settings, share
        self._summaries: list[Summary] = []
        self._flags: list[tuple[Figures, Mask]] = []
        self.totals = Totals(withheld="forbidden")
        if not share.statistics or settings.privacy:
            return
        source = open_source(settings.data, settings.seed, model=settings.model)
        self._loaded = loaded = source.loaded
        train, test = source.rows(loaded.survey, site_index, site_count)
        self._rows = np.concatenate([train, test])
        self._rule = rule = Disclosure.of(share, self._rows, loaded.groups)
        self.totals = Totals(withheld=None if rule.allows() else "too few", fewest_patients=share.fewest_patients)
        if not rule.allows():
            return
        is_test = np.arange(len(self._rows)) >= len(train)
        self.totals.samples = len(self._rows)
        self.totals.patients = None if loaded.groups is None else int(rule.patients.max()) + 1
        self.totals.test_samples = len(test) if rule.allows(is_test) and rule.allows(~is_test) else None
        self._summaries = [*self._targets(), *(self._features() if loaded.preparer else ())]
        summaries.round_alternatives(self._flags, share.fewest_patients)

    @property
    def columns(self) -> list[Figures]:
        return [summary.figures for summary in self._summaries]

    def histograms(self, edges: Mapping[str, Sequence[float]]) -> dict[str, list[int]]:
        return {
            key: summaries.histogram(summary, sorted(edges[key]), self._rule)
            for summary in self._summaries
            if summary.told is not None and (key := summary.figures.key) in edges
        }

    def _features(self) -> Iterator[Summary]:
        from sitefold.data.tables.patients import is_named_as_identifier

        table: Any = self._loaded.preparer
        for column in getattr(table, "features", ()):
            values = column.values[self._rows]
            is_withheld = column.name in table.left_out or is_named_as_identifier(column.name)
            if column.fault and not is_withheld:
                raise InputError(column.fault)
            if column.kind == "dates" or is_withheld:
                yield Summary(summaries.of_presence(column.name, column.kind, column.missing(self._rows), self._rule))
            elif column.kind == "text":
                yield Summary(summaries.of_categories(column.name, "feature", values, column.levels, self._rule))
            else:
                yield self._numbers(column.name, "feature", values)

    def _targets(self) -> Iterator[Summary]:
        data, survey, pool = self._settings.data, self._loaded.survey, self._loaded.pool
        task = survey.task or self._settings.model.task
        named = data.target if isinstance(data.target, list) else [data.target] if data.target else []
        if task in (None, "classify") and (classes := pool.class_labels()) is not None:
            if self._shares_classes():
                names = survey.classes or [str(label) for label in range(survey.outputs)]
                title = named[0] if len(named) == 1 else "class"
                yield Summary(summaries.of_categories(title, "target", classes.numpy()[self._rows], names, self._rule))
            return
        stored = getattr(pool, "labels", None)  # masks, and a user's own loader, have theirs only batch by batch
        if stored is None or stored.ndim > 2:
            return
        columns = stored.numpy().reshape(len(stored), -1)[self._rows].astype(np.float64).T
        if task == "survival":
            yield self._numbers(data.time or "time", "target", columns[0])
            if self._shares_classes():
                yield self._numbers(data.event or "event", "target", columns[1])
        elif task == "multilabel":
            for number, flags in enumerate(columns if self._shares_classes() else ()):
                name = survey.classes[number] if survey.classes else str(number)
                summary = self._numbers(name, "target", np.where(flags < 0, np.nan, flags))
                if self._rule.allows(flags == 1):  # else its name is a rare category's
                    yield summary
        elif task in (None, "regress"):
            numbered = ["target"] if len(columns) == 1 else [f"target {n + 1}" for n in range(len(columns))]
            for name, values in zip(named if len(named) == len(columns) else numbered, columns, strict=True):
                yield self._numbers(name, "target", values)

    def _shares_classes(self) -> bool:
        self.totals.withholds_classes = not self._share.class_counts
        return self._share.class_counts

    def _numbers(self, name: str, role: Role, values: Numbers) -> Summary:
        summary = summaries.of_numbers(name, role, values, self._rule)
        if np.all((values == 0) | (values == 1) | np.isnan(values)):
            self._flags.append((summary.figures, values == 1))
        return summary
