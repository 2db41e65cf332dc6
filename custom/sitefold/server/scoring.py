"""Adding sites' scores up, and keeping the best model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sitefold.metrics.catalog import METRICS
from sitefold.metrics.score import Score
from sitefold.runs.progress import Best, Progress
from sitefold.runs.tensor_files import save_tensors
from sitefold.server.model import GlobalModel
from sitefold.settings.schema import FederationSettings

if TYPE_CHECKING:
    from sitefold.server.run import Run


def record(run: "Run", model: GlobalModel, scores: dict[str, Score]) -> None:
    """The scores of the last finished round's model."""
    progress = run.progress
    run.journal.emit("score", round=progress.round, score=overall(scores))
    if line := progress.unscored:
        line["global"] = Score.total(scores.values()).figures()
        for site, score in scores.items():
            line["sites"].setdefault(site, {"joined": False})["global"] = score.figures()
        run.journal.add_round(line)
        progress.unscored = None
        if beats(scores, progress.best.scores if progress.best else None):
            save_model(run, model, scores, run.folder.best)
            progress.best = Best(round=progress.round, scores=scores)


def save_model(run: "Run", model: GlobalModel, scores: Mapping[str, Score], path: Path) -> None:
    labels = asdict(run.progress.labels) if run.progress.labels else {}
    save_tensors(path, model.state_dict(), {"round": run.progress.round, "score": overall(scores), **labels})


def out_of_patience(progress: Progress, federation: FederationSettings) -> bool:
    """The last round's model is not yet scored."""
    return bool(federation.patience and progress.best and progress.round - progress.best.round > federation.patience)


def overall(scores: Mapping[str, Score]) -> dict[str, Any] | None:
    """The means over all these sites' test data, and whose data that is."""
    means = Score.total(scores.values()).figures()
    return means and means | {"sites": [site for site, score in scores.items() if score.samples]}


def beats(new: Mapping[str, Score], old: Mapping[str, Score] | None) -> bool:
    """On the sites that scored both: a hard site's absence makes no model best."""
    if old is None:
        return _merit(new, list(new)) is not None
    common = [site for site in new if site in old]
    challenger, holder = _merit(new, common), _merit(old, common)
    return challenger is not None and (holder is None or challenger > holder)


def _merit(scores: Mapping[str, Score], sites: list[str]) -> list[float] | None:
    means = Score.total(scores[site] for site in sites).figures()
    if not means or means.get("loss") is None:
        return None
    return [metric.direction * (means.get(name) or 0.0) for name, metric in METRICS.items()]


def confusion(by_site: Mapping[str, list[tuple[int, int, int]] | None], outputs: int) -> dict[str, Any] | None:
    sharing = {site: cells for site, cells in by_site.items() if cells is not None}
    counts: Counter[tuple[int, int]] = Counter()
    for cells in sharing.values():
        counts.update({(true, guess): count for true, guess, count in cells if max(true, guess) < outputs})
    return {"sites": list(sharing), "counts": [[*cell, n] for cell, n in sorted(counts.items())]} if counts else None
