"""Self-contained HTML pages: for a run, for several runs side by side, and for `sitefold stats`."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from sitefold.algorithms import load_algorithm
from sitefold.config.declarations import kind_of
from sitefold.config.reading import flatten
from sitefold.config.schema import EXCLUSIVE_TRAIN_KEYS
from sitefold.data.statistics.figures import Statistics
from sitefold.errors import InputError
from sitefold.files import replacing
from sitefold.metrics.score import MEAN_OF, METRICS
from sitefold.plugins import ALGORITHMS, Target, is_own
from sitefold.report import (
    charts,
    format_count,
    format_duration,
    format_metric,
    format_percent,
    format_setting,
    format_size,
    tables,
)
from sitefold.report.statistics_rows import blocks, notes
from sitefold.report.tables import Record, StoredRun, dig, read_run
from sitefold.runs.folder import RunFolder

# One for the process: it keeps the templates that it has compiled.
_TEMPLATES = Environment(loader=PackageLoader("sitefold.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
_TEMPLATES.globals.update(charts=charts, tables=tables, format_count=format_count, format_percent=format_percent)
_TEMPLATES.globals["CLASS_METRICS"] = [name for name, metric in METRICS.items() if Target.CLASS in metric.targets]


def write_report(folder: Path) -> Path:
    run = read_run(folder)
    return _write(
        folder / "report.html",
        "run.html",
        run=run,
        result=run.result,
        figures=_headline_figures(run),
        scored_on=tables.scored_on(run.result),
        settings=applied_settings(run.result),
    )


def write_comparison(folders: list[Path], out: Path) -> Path:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name the file to write, such as {out / 'comparison.html'}.")
    runs = {name: read_run(folder) for name, folder in name_runs(folders).items()}
    return _write(out, "comparison.html", runs=runs, results={name: run.result for name, run in runs.items()})


def write_statistics_page(folder: RunFolder) -> Path:
    whole = Statistics.read(folder.statistics)
    colours = [*map(charts.colour, range(len(whole.sites))), charts.INK]
    content = {"whole": whole, "blocks": blocks(whole), "notes": notes(whole), "colours": colours}
    return _write(folder.statistics_page, "statistics.html", **content)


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
    for metric in tables.headline_names(result, final or best):
        notes = ["the sites' weighted mean"] if dig(final, MEAN_OF, metric) else []
        if worst := tables.worst_site(result, metric):
            notes.append(f"{format_metric(metric, tables.by_site(result, metric)[worst])} at the worst site, {worst}")
        is_alike = bool(dig(best, MEAN_OF, metric)) == bool(dig(final or best, MEAN_OF, metric))
        if best and metric in best and is_alike and (tables.best_note(result) or not final):
            notes.append(f"{format_metric(metric, best[metric])} at the best round, {best['round']}")
        figures.append((f"Final {metric}", format_metric(metric, dig(final, metric)), "\n".join(notes)))
    stopped = f", stopped by {result['stopped_by']}" if result.get("stopped_by") else ""
    planned = f"of {format_count(result.get('rounds_planned'))}{stopped}"
    seconds = run.series("seconds").values()
    pace = f"{format_duration(sum(seconds) / len(seconds))} a round" if seconds else ""
    sent, received = (format_size(tables.site_total(result, key)) for key in ("bytes_sent", "bytes_received"))
    return [
        *figures,
        ("Rounds", format_count(result.get("rounds_completed")), planned),
        ("Time", format_duration(result.get("seconds")), pace),
        ("Sent by sites", sent, f"{received} received"),
    ]


def _write(path: Path, template: str, **content: Any) -> Path:
    page = _TEMPLATES.get_template(template).render(content)
    with replacing(path) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")  # a class folder's name need not be valid Unicode
    return path


Flat = dict[str, Any]
_ADAPTIVE = ("adam", "yogi")
_OF_THE_TRAINER = (
    "train.compile train.batch_size train.rank_batch_size train.accumulation train.epochs train.steps train.max_steps "
    "train.optimizer train.lr train.momentum train.betas train.eps train.weight_decay train.clip train.schedule "
    "train.warmup_steps train.keep_optimizer train.log_every train.checkpoint_every train.precision model.name"
)


def _has_pictures(of: Flat) -> bool:
    return kind_of(of["data.name"]).has_images


def _is_read_by_the_algorithm(key: str, strategy: str) -> bool:
    """False for a key that only other algorithms read."""
    readers = [name for name in ALGORITHMS.built_in if key.removeprefix("federation.") in load_algorithm(name).keys]
    return not readers or strategy in readers or (is_own(strategy) and key == "federation.weighting")


# A key, or a section, applies unless one of its lines here says otherwise.
_CONDITIONS: list[tuple[str, Callable[[Flat], object]]] = [
    ("format", lambda of: False),
    (_OF_THE_TRAINER, lambda of: not of["train.script"]),
    ("data.augment data.flip data.crop data.normalize data.image_size", _has_pictures),
    ("data.padding", lambda of: _has_pictures(of) and of["data.augment"]),
    ("data.skip_unreadable data.max_pixels", lambda of: kind_of(of["data.name"]).has_own_images),
    ("data.holdout", lambda of: not kind_of(of["data.name"]).has_test_set and not of["data.validation"]),
    ("data.alpha", lambda of: of["data.split"] == "dirichlet"),
    ("train.epochs", lambda of: not of["train.steps"]),
    ("train.batch_size", lambda of: not of["train.rank_batch_size"]),
    ("train.momentum", lambda of: of["train.optimizer"] == "sgd"),
    ("train.betas train.eps", lambda of: of["train.optimizer"] != "sgd"),
    ("deepspeed", lambda of: of["train.engine"] == "deepspeed"),
    ("federation.topk_fraction", lambda of: of["federation.compression"] == "topk"),
    ("federation.broadcast_fraction", lambda of: of["federation.broadcast_compression"] == "topk"),
    ("federation.server_momentum", lambda of: of["federation.server_optimizer"] not in _ADAPTIVE),
    ("federation.server_betas federation.server_eps", lambda of: of["federation.server_optimizer"] in _ADAPTIVE),
]


def applied_settings(result: Record) -> dict[str, dict[str, str]]:
    """The settings that had any effect, by section, as text. One for all sites counts if it applied at any."""
    settings = result.get("settings") or {}
    common = flatten({key: value for key, value in settings.items() if key != "sites"})
    own = {site: flatten(table) for site, table in (settings.get("sites") or {}).items()}
    at_sites = {site: _with_own(common, own.get(site, {})) for site in result.get("sites") or own or [""]}
    listed = {
        key: value
        for key, value in common.items()
        if any(key not in own.get(site, ()) and _applies(key, merged) for site, merged in at_sites.items())
    }
    for site, merged in at_sites.items():
        listed |= {f"sites.{site}.{key}": value for key, value in own.get(site, {}).items() if _applies(key, merged)}
    sections: dict[str, dict[str, str]] = {"": {}}  # first, since it has no heading
    for key, value in listed.items():
        section, _, name = key.rpartition(".")
        if value is not None and value != []:
            sections.setdefault(section, {})[name] = format_setting(value)
    return sections


def _with_own(common: Flat, own: Flat) -> Flat:
    displaced = {f"train.{second}": None for first, second in EXCLUSIVE_TRAIN_KEYS if f"train.{first}" in own}
    return defaultdict(lambda: None, common | displaced | own)


def _applies(key: str, settings: Flat) -> bool:
    if not _is_read_by_the_algorithm(key, settings["federation.strategy"]):
        return False
    names = {key, key.partition(".")[0]}
    return all(condition(settings) for keys, condition in _CONDITIONS if names.intersection(keys.split()))
