"""The report's charts and heat maps. The templates turn them into SVG, and so escape all text."""

import colorsys
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from sitefold.metrics.score import MEAN_OF, metric_named, metric_names
from sitefold.report import format_duration, format_size, tables
from sitefold.report.tables import Record, StoredRun, class_names, dig, site_total

Format = Callable[[float], str]
INK = "#1b2430"
PALETTE = ("#2f6fde", "#e8833a", "#1f9e78", "#d1467c", "#8459d9", "#b39100", "#19a2c4", "#8d5b3f")
_PHASE_COLOURS = {
    "train": "#2f6fde",
    "evaluate": "#1f9e78",
    "load": "#e8833a",
    "other site work": "#8459d9",
    "aggregate": "#d1467c",
    "transfer and waiting": "#c3cad4",
}
_CURVES = {
    "roc": ("ROC curve", "false positive rate", "true positive rate"),
    "calibration": ("Calibration", "predicted probability", "share that is positive"),
}
_MOST_COLUMNS = 100  # of a heat map: more would each be thinner than a few pixels


def colour(index: int) -> str:
    """The colour of the nth site, run or class."""
    if index < len(PALETTE):
        return PALETTE[index]
    # Steps of the golden angle keep any number of hues apart.
    channels = colorsys.hls_to_rgb(index * 0.381966 % 1, 0.68 if index // len(PALETTE) % 2 else 0.36, 0.55)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)


@dataclass(frozen=True)
class Series:
    """One named line of a chart, or one layer of its bars."""

    name: str
    colour: str
    points: Collection[tuple[float, float]]
    bold: bool = False


@dataclass(frozen=True)
class Axis:
    """A chart's range of values in one direction, with its ticks."""

    low: float
    high: float
    ticks: list[float]
    title: str = ""

    @classmethod
    def around(cls, values: Collection[float]) -> "Axis":
        """The shortest axis between round numbers that holds all values."""
        low, high = min(values), max(values)
        if high - low <= 1e-4 * abs(high):
            margin = abs(high) * 0.05 or 1
            low, high = low - margin if low else 0, high + margin
        step = _round_step((high - low) / 5)
        ticks = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
        return cls(ticks[0], ticks[-1], ticks)

    @classmethod
    def of_rounds(cls, rounds: Collection[float], margin: float) -> "Axis":
        first, last = int(min(rounds)), int(max(rounds))
        step = max(1, int(_round_step(max(1, last - first) / 10)))
        margin = margin if last > first else 2
        return cls(first - margin, last + margin, [n for n in range(first, last + 1) if n % step == 0], "round")

    def place(self, value: float, start: float, end: float) -> float:
        return round(start + (value - self.low) / (self.high - self.low) * (end - start), 1)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * 0.999)


@dataclass(frozen=True)
class Chart:
    """A chart of lines or stacked bars, which places its values in SVG coordinates."""

    LEFT: ClassVar = 56
    TOP: ClassVar = 10

    title: str
    series: list[Series]
    across: Axis
    up: Axis
    label: Format = str  # of a value
    total: Format | None = None  # for stacked bars, in place of lines: of a series' sum
    right: int = 508
    bottom: int = 186

    def x(self, value: float) -> float:
        return self.across.place(value, self.LEFT, self.right)

    def y(self, value: float) -> float:
        return self.up.place(value, self.bottom, self.TOP)

    def path(self, series: Series) -> str:
        """A line that breaks at each round with no value. A lone point is a stroke of no length: a dot."""
        strokes, before = [], -math.inf
        for x, y in series.points:
            strokes.append(f"L{self.x(x)},{self.y(y)}" if x - before <= 1 else f"M{self.x(x)},{self.y(y)}h0")
            before = x
        return "".join(strokes)

    def stacks(self) -> Iterator[tuple[Series, str]]:
        """Each series as one path of bars, which stand on those of the series before it."""
        tops: dict[float, float] = {}
        for series in self.series:
            bars = []
            for number, value in series.points:
                base = tops.get(number, 0)
                tops[number] = base + value
                left, right = self.x(number - 0.4), self.x(number + 0.4)
                bars.append(f"M{left},{self.y(base)}V{self.y(base + value)}H{right}V{self.y(base)}Z")
            yield series, "".join(bars)


def line_chart(title: str, series: Iterable[Series], metric: str) -> Iterator[Chart]:
    """A metric over the rounds, if there is anything to draw."""
    if drawn := [one for one in series if one.points]:
        rounds, values = zip(*(point for one in drawn for point in one.points), strict=True)
        scale, unit = (100, "%") if metric_named(metric).percent and max(values) <= 1 else (1, "")
        yield Chart(title, drawn, Axis.of_rounds(rounds, 0.1), Axis.around(values), lambda y: f"{y * scale:.5g}{unit}")


def _bar_chart(title: str, series: Iterable[Series], label: Format, total: Format) -> Iterator[Chart]:
    """Stacked bars over the rounds, if there is anything to draw. Every series has every round."""
    if drawn := [one for one in series if any(value for _, value in one.points)]:
        heights = [sum(value for _, value in bar) for bar in zip(*(one.points for one in drawn), strict=True)]
        yield Chart(title, drawn, Axis.of_rounds(dict(drawn[0].points), 0.6), Axis.around([0, *heights]), label, total)


def score_charts(run: StoredRun) -> Iterator[Chart]:
    """A run's scores and training loss over the rounds, for each site and for all."""

    def by_site(*path: str) -> list[Series]:
        return [Series(site, colour(n), run.series("sites", site, *path).items()) for n, site in enumerate(run.sites)]

    def metrics_of(model: str) -> list[str]:
        holders = (holder for record in run.rounds for holder in (record, *(record.get("sites") or {}).values()))
        return tables.headline_names(run.result, dict.fromkeys(metric_names(holder.get(model) for holder in holders)))

    for metric in metrics_of("global"):
        values = run.series("global", metric)
        # A pooled figure after weighted means would look like a jump in the last round.
        means = {number: values[number] for number in run.series("global", MEAN_OF, metric) if number in values}
        overall = Series("all sites", INK, (means or values).items(), bold=True)
        title = f"Global model: {metric}" + (", with the sites' weighted mean for all" if means else "")
        yield from line_chart(title, [*by_site("global", metric), overall], metric)
    yield from line_chart("Training loss", by_site("train_loss"), "loss")
    for metric in metrics_of("local")[:1]:
        yield from line_chart(f"Each site's model before averaging: {metric}", by_site("local", metric), metric)


def overlaid_charts(runs: dict[str, StoredRun]) -> Iterator[Chart]:
    """Each metric of the global model over the rounds, with a line for each run."""
    for metric in metric_names(record.get("global") for run in runs.values() for record in run.rounds):
        if not metric_named(metric).is_count:
            values = {name: run.series("global", metric).items() for name, run in runs.items()}
            series = (Series(name, colour(index), values[name], bold=True) for index, name in enumerate(runs))
            yield from line_chart(f"Global model: {metric}", series, metric)


def cost_charts(run: StoredRun) -> Iterator[Chart]:
    """Stacked bars of each round's time and traffic."""
    phases = {record["round"]: round_phases(record) for record in run.rounds}
    time = [
        Series(phase, shade, [(number, seconds[phase]) for number, seconds in phases.items()])
        for phase, shade in _PHASE_COLOURS.items()
    ]
    traffic = [
        Series(name, shade, [(record["round"], site_total(record, key)) for record in run.rounds])
        for name, shade, key in (("sent by sites", "#2f6fde", "bytes_sent"), ("received", "#a9c4f2", "bytes_received"))
    ]
    yield from _bar_chart("Time, as the slowest site spent it", time, "{:,.6g} s".format, format_duration)
    yield from _bar_chart("Bytes, over all sites", traffic, format_size, format_size)


def round_phases(record: Record) -> dict[str, float]:
    """A round's seconds by phase. Sites work at the same time, so the round waits for the slowest alone."""
    timings = [site.get("seconds") or {} for site in (record.get("sites") or {}).values()]
    slowest = max(timings, key=lambda seconds: seconds.get("total") or 0, default={})
    phases = {phase: slowest.get(phase) or 0 for phase in ("train", "evaluate", "load")}
    phases["other site work"] = max(0, (slowest.get("total") or 0) - sum(phases.values()))
    phases["aggregate"] = record.get("aggregate_seconds") or 0
    phases["transfer and waiting"] = max(0, (record.get("seconds") or 0) - sum(phases.values()))
    return phases


def curve_charts(run: StoredRun) -> Iterator[Chart]:
    """The final model's ROC and calibration curves: for each class, or of one class for each site and for all."""
    for kind, (title, *axis_titles) in _CURVES.items():
        if not run.curves or not (pooled := run.curves["pooled"].get(kind)):
            continue
        if len(pooled) > 1:
            names = class_names(run.result, max(map(int, pooled)) + 1)
            series = [Series(names[int(index)], colour(n), pooled[index]) for n, index in enumerate(pooled)]
        else:
            [(index, points)] = pooled.items()
            own = [dig(run.curves, "sites", site, kind, index) for site in run.sites if len(run.curves["sites"]) > 1]
            series = [Series(run.sites[n], colour(n), curve) for n, curve in enumerate(own) if curve]
            series.append(Series("all sites", INK, points, bold=True))
        across, up = (Axis(0, 1, [0, 0.2, 0.4, 0.6, 0.8, 1], text) for text in axis_titles)
        yield Chart(title, series, across, up, right=Chart.LEFT + 300, bottom=Chart.TOP + 300)


class Heatmap:
    """Counts by row and class. The rows are classes too, unless they are named. Many classes share their cells."""

    def __init__(self, counts: Mapping[tuple[int, int], int], classes: list[str], rows: Sequence[str] = ()) -> None:
        self.group = math.ceil(len(classes) / _MOST_COLUMNS)
        parts = (classes[start : start + self.group] for start in range(0, len(classes), self.group))
        self.columns = [part[0] if len(part) == 1 else f"{part[0]} … {part[-1]}" for part in parts]
        self.rows, self.labelled = rows or self.columns, len(self.columns) <= tables.LABELLED_CLASSES
        self.counts, totals = Counter[tuple[int, int]](), Counter[int]()
        for (row, column), count in counts.items():
            row = row if rows else row // self.group
            self.counts[row, column // self.group] += count
            totals[row] += count
        self.shares = {cell: count / totals[cell[0]] for cell, count in self.counts.items() if count}
        largest = max(self.shares.values(), default=1)
        # The power lifts small shares, so that rare mistakes show beside the diagonal.
        self.shades = {cell: round((share / largest) ** 0.7, 2) for cell, share in self.shares.items()}


def confusion_map(result: Record) -> Heatmap | None:
    """The final model's confusion matrix, if any site shared one."""
    counts = tables.confusion_counts(result)
    return Heatmap(counts, class_names(result, max(map(max, counts)) + 1)) if counts else None


def class_mix_map(run: StoredRun) -> Heatmap | None:
    """Training samples by site and class, if any site shared its counts."""
    mixes = {site: mix for site in run.sites if (mix := dig(run.result, "sites", site, "class_counts"))}
    counts = {(row, index): count for row, mix in enumerate(mixes.values()) for index, count in enumerate(mix)}
    return Heatmap(counts, class_names(run.result, max(map(len, mixes.values()))), list(mixes)) if mixes else None
