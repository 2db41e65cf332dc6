"""Adding sites' scores up, and keeping the best model."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sitefold.data.target_scale import in_own_unit
from sitefold.files import write_json
from sitefold.metrics.best_by import Criterion
from sitefold.metrics.catalog import metric_named, metric_names
from sitefold.metrics.score import Score, overall, pooled
from sitefold.runs.folder import FORMAT
from sitefold.runs.progress import Best, Progress
from sitefold.runs.tensor_files import save_tensors
from sitefold.server.model import GlobalModel
from sitefold.settings.schema import FederationSettings

if TYPE_CHECKING:
    from sitefold.server.run import Run


def record(run: "Run", model: GlobalModel, scores: dict[str, Score], validation: dict[str, Score]) -> None:
    """Store the last finished round's scores on the test and the validation data, and keep its model if it is best."""
    progress, by, figures = run.progress, run.criterion, overall(scores)
    own = {by.name}.union(*(score.sums for score in scores.values()))
    shown = [name for name in metric_names([figures]) if metric_named(name).brief or name in own]
    run.journal.emit("score", round=progress.round, score=_with_sites(figures, scores), shown=shown)
    if not (line := progress.unscored):
        return
    line["global"] = figures
    if validated := overall(validation):
        line["validation"] = validated
    for site, score in scores.items():
        line["sites"].setdefault(site, {"joined": False})["global"] = score.figures()
    run.journal.add_round(line)
    progress.unscored = None
    deciding = validation if progress.first_format >= 3 else scores
    if _choose(run, deciding) if run.chooses_best else figures:
        save_model(run, model, scores, run.folder.best)


def _choose(run: "Run", scores: dict[str, Score]) -> bool:
    """Whether these scores make the last finished round the best so far."""
    progress, by, figures = run.progress, run.criterion, overall(scores)
    if figures and run.job.settings.model.best_by and by.name not in figures:
        run.warn(
            f"No site reported {by.name}, so the loss chose the best model in its place. A site's validation data may "
            "have one class only, or the site may not share class counts."
        )
    if is_best := beats(scores, progress.best, by):
        kept = {site: score.slim() for site, score in scores.items()}
        progress.best = Best(round=progress.round, scores=kept, figures=figures)
    return is_best


def save_model(run: "Run", model: GlobalModel, scores: Mapping[str, Score], path: Path) -> None:
    labels = asdict(run.progress.labels) if run.progress.labels else {}
    base = {"base_hash": run.progress.base_hash} if run.progress.base_hash else {}
    weights = in_own_unit(model.state_dict(), run.progress.labels)
    save_tensors(path, weights, {"round": run.progress.round, "score": summary(scores), **labels, **base})


def out_of_patience(progress: Progress, federation: FederationSettings) -> bool:
    """The last round's model is not yet scored."""
    return bool(federation.patience and progress.best and progress.round - progress.best.round > federation.patience)


def summary(scores: Mapping[str, Score]) -> dict[str, Any] | None:
    """The figures over all these sites' test data, and whose data that is."""
    return _with_sites(overall(scores), scores)


def intervals(scores: Mapping[str, Score]) -> dict[str, Any]:
    return {"final": pooled(scores).intervals(), "sites": {site: score.intervals() for site, score in scores.items()}}


def save_curves(run: "Run", scores: Mapping[str, Score]) -> None:
    """The final model's, over the sites that sent histograms."""
    own = {site: score.curves() for site, score in scores.items() if score.states != score.slim().states}
    run.folder.curves.unlink(missing_ok=True)
    if curves := Score.total(scores[site] for site in own).curves():
        write_json(run.folder.curves, {"format": FORMAT, "round": run.progress.round, "pooled": curves, "sites": own})


def _with_sites(figures: dict[str, Any] | None, scores: Mapping[str, Score]) -> dict[str, Any] | None:
    return figures and figures | {"sites": [site for site, score in scores.items() if score.samples]}


def beats(new: Mapping[str, Score], best: Best | None, by: Criterion) -> bool:
    """On the sites that scored both: a hard site's absence makes no model best."""
    if not best or (best.figures and best.scores.keys() == new.keys()):
        challenger, holder = overall(new) or {}, (best and best.figures) or {}
    else:
        common = [site for site in new if site in best.scores]
        challenger, holder = (overall({site: one[site].slim() for site in common}) or {} for one in (new, best.scores))
    # A script's own figures need not have a loss. None is one that was not finite.
    deciding = [name for name in (by.name, "loss") if name in challenger]
    if not deciding or any(challenger[name] is None for name in deciding):
        return False
    if holder.get("loss", holder.get(by.name)) is None:
        return True
    if by.name in challenger and holder.get(by.name) not in (None, challenger[by.name]):
        return by.direction * (challenger[by.name] - holder[by.name]) > 0
    return challenger.get("loss", math.inf) < holder.get("loss", math.inf)


def confusion(by_site: Mapping[str, list[tuple[int, int, int]] | None], outputs: int) -> dict[str, Any] | None:
    sharing = {site: cells for site, cells in by_site.items() if cells is not None}
    counts: Counter[tuple[int, int]] = Counter()
    for cells in sharing.values():
        counts.update({(true, guess): count for true, guess, count in cells if max(true, guess) < outputs})
    return {"sites": list(sharing), "counts": [[*cell, n] for cell, n in sorted(counts.items())]} if counts else None
