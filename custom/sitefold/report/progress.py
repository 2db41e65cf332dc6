"""What happened over the rounds: scores, time, traffic and attendance."""

from collections.abc import Callable
from itertools import groupby

from sitefold.metrics.catalog import MEAN_OF, metric_named, metric_names
from sitefold.report import formats
from sitefold.report.charts import INK, Chart, Series, bar_chart, colour, line_chart
from sitefold.report.records import Record, StoredRun, dig, site_total
from sitefold.report.scores import headline_names

PHASE_COLOURS = {
    "train": "#2f6fde",
    "evaluate": "#1f9e78",
    "load": "#e8833a",
    "other site work": "#8459d9",
    "aggregate": "#d1467c",
    "transfer and waiting": "#c3cad4",
}


def score_charts(run: StoredRun) -> list[Chart]:
    sites = run.sites

    def by_site(*path: str) -> list[Series]:
        return [Series(site, colour(index), run.series("sites", site, *path)) for index, site in enumerate(sites)]

    charts = []
    for metric in _metrics(run, "global"):
        values = run.series("global", metric)
        # A pooled figure after weighted means would look like a jump in the last round.
        means = {number: values[number] for number in run.series("global", MEAN_OF, metric) if number in values}
        overall = Series("all sites", INK, means or values, bold=True)
        title = f"Global model: {metric}" + ", with the sites' weighted mean for all" * bool(means)
        charts.append(line_chart(title, [*by_site("global", metric), overall], _label(metric)))
    charts.append(line_chart("Training loss", by_site("train_loss"), _label("loss")))
    for metric in _metrics(run, "local")[:1]:
        charts.append(
            line_chart(f"Each site's model before averaging: {metric}", by_site("local", metric), _label(metric))
        )
    return [chart for chart in charts if chart]


def overlaid_charts(runs: dict[str, StoredRun]) -> list[Chart]:
    charts = [
        line_chart(
            f"Global model: {metric}",
            [
                Series(name, colour(index), run.series("global", metric), bold=True)
                for index, (name, run) in enumerate(runs.items())
            ],
            _label(metric),
        )
        for metric in metric_names(record.get("global") for run in runs.values() for record in run.rounds)
        if not metric_named(metric).is_count
    ]
    return [chart for chart in charts if chart]


def cost_charts(run: StoredRun) -> list[tuple[Chart, Callable[[float], str]]]:
    """Time and traffic, each with the format of its totals."""
    phases = {record["round"]: round_phases(record) for record in run.rounds}
    time = [
        Series(phase, shade, {number: seconds[phase] for number, seconds in phases.items()})
        for phase, shade in PHASE_COLOURS.items()
    ]
    traffic = [
        Series(name, shade, {record["round"]: site_total(record, key) for record in run.rounds})
        for name, shade, key in (("sent by sites", "#2f6fde", "bytes_sent"), ("received", "#a9c4f2", "bytes_received"))
    ]
    charts = [
        (bar_chart("Time, as the slowest site spent it", time, lambda seconds: f"{seconds:,.6g} s"), formats.duration),
        (bar_chart("Bytes, over all sites", traffic, formats.size), formats.size),
    ]
    return [(chart, total) for chart, total in charts if chart]


def round_phases(record: Record) -> dict[str, float]:
    """A round's seconds by phase. Sites work at the same time, so the round waits for the slowest alone."""
    timings = [site.get("seconds") or {} for site in (record.get("sites") or {}).values()]
    slowest = max(timings, key=lambda seconds: seconds.get("total") or 0, default={})
    phases = {phase: slowest.get(phase) or 0 for phase in ("train", "evaluate", "load")}
    phases["other site work"] = max(0, (slowest.get("total") or 0) - sum(phases.values()))
    phases["aggregate"] = record.get("aggregate_seconds") or 0
    phases["transfer and waiting"] = max(0, (record.get("seconds") or 0) - sum(phases.values()))
    return phases


def attendance(run: StoredRun) -> dict[str, list[tuple[str, list[int]]]]:
    """For each site, its stretches of rounds `joined`, `missed` or `idle`. Empty if every site joined every round."""

    def state(record: Record, site: str) -> str:
        if site in (record.get("missed") or {}):
            return "missed"
        return "joined" if dig(record, "sites", site, "joined") else "idle"

    states = {site: [(state(record, site), record["round"]) for record in run.rounds] for site in run.sites}
    if all(name == "joined" for row in states.values() for name, _ in row):
        return {}
    return {
        site: [(name, [number for _, number in stretch]) for name, stretch in groupby(row, key=lambda pair: pair[0])]
        for site, row in states.items()
    }


def _metrics(run: StoredRun, model: str) -> list[str]:
    holders = (holder for record in run.rounds for holder in (record, *(record.get("sites") or {}).values()))
    return headline_names(run.result, dict.fromkeys(metric_names(holder.get(model) for holder in holders)))


def _label(metric: str) -> Callable[[float], str]:
    if metric_named(metric).percent:
        return lambda value: f"{value * 100:.5g}%"
    return lambda value: f"{value:.5g}"
