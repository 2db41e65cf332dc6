"""Self-contained HTML pages: one for a run, and one that compares runs."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from sitefold.errors import InputError
from sitefold.files import replacing
from sitefold.metrics.catalog import MEAN_OF, METRICS
from sitefold.report import classes, curves, formats, progress, scores, tables
from sitefold.report.applied import applied_settings
from sitefold.report.charts import INK, colour
from sitefold.report.records import StoredRun, dig, read_run, site_total

_CLASS_METRICS = [name for name, metric in METRICS.items() if "classify" in metric.tasks]


def write_report(folder: Path) -> Path:
    run = read_run(folder)
    result = run.result
    return _write(
        folder / "report.html",
        "run.html",
        run=run,
        result=result,
        figures=_headline_figures(run),
        scored_on=scores.scored_on(result),
        final=scores.score_table(run),
        squares=curves.squares(run),
        scores=progress.score_charts(run),
        sites=tables.sites_table(run),
        comparison=tables.comparison_table(result),
        verdict=tables.comparison_verdict(result),
        class_results=classes.class_results(result),
        confusion=classes.confusion_map(result),
        class_mix=classes.class_mix_map(run),
        costs=progress.cost_charts(run),
        attendance=progress.attendance(run),
        missed=tables.missed_table(run),
        settings=applied_settings(result),
    )


def write_comparison(folders: list[Path], out: Path) -> Path:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name the file to write, such as {out / 'comparison.html'}.")
    runs = {name: read_run(folder) for name, folder in name_runs(folders).items()}
    results = {name: run.result for name, run in runs.items()}
    return _write(
        out,
        "comparison.html",
        names=list(runs),
        runs=tables.runs_table(results),
        scores=progress.overlaid_charts(runs),
        differences=tables.differences_table(results),
    )


def name_runs(folders: list[Path]) -> dict[str, Path]:
    """Each folder under the shortest end of its path that tells all of them apart."""
    paths = [folder.resolve().parts for folder in folders]
    for depth in range(1, max(map(len, paths), default=0) + 1):
        named = {str(Path(*parts[-depth:])): folder for parts, folder in zip(paths, folders, strict=True)}
        if len(named) == len(folders):
            return named
    raise InputError("Name each run to compare once.")


def _headline_figures(run: StoredRun) -> list[tuple[str, str, str]]:
    """The label, value and note of each figure at the top of the page."""
    result = run.result
    final, best = result.get("final"), result.get("best")
    figures = []
    for metric in scores.headline_names(result, final or best):
        notes = ["the sites' weighted mean"] if dig(final, MEAN_OF, metric) else []
        if worst := scores.worst_site(result, metric):
            notes.append(f"{formats.metric(metric, scores.by_site(result, metric)[worst])} at the worst site, {worst}")
        is_alike = bool(dig(best, MEAN_OF, metric)) == bool(dig(final or best, MEAN_OF, metric))
        if best and metric in best and is_alike and (scores.best_note(result) or not final):
            notes.append(f"{formats.metric(metric, best[metric])} at the best round, {best['round']}")
        figures.append((f"Final {metric}", formats.metric(metric, dig(final, metric)), "\n".join(notes)))
    stopped = f", stopped by {result['stopped_by']}" if result.get("stopped_by") else ""
    planned = f"of {formats.count(result.get('rounds_planned'))}{stopped}"
    seconds = run.series("seconds").values()
    pace = f"{formats.duration(sum(seconds) / len(seconds))} a round" if seconds else ""
    sent, received = (formats.size(site_total(result, key)) for key in ("bytes_sent", "bytes_received"))
    return [
        *figures,
        ("Rounds", formats.count(result.get("rounds_completed")), planned),
        ("Time", formats.duration(result.get("seconds")), pace),
        ("Sent by sites", sent, f"{received} received"),
    ]


def _write(path: Path, template: str, **content: Any) -> Path:
    templates = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=templates, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(formats=formats, colour=colour, INK=INK, CLASS_METRICS=_CLASS_METRICS)
    page = environment.get_template(template).render(content)
    with replacing(path) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")  # a class folder's name need not be valid Unicode
    return path
