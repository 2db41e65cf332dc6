"""Scoring models at the sites and keeping the best: the global model each round, and at the end the sites' own."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sitefold.algorithms.fedavg import FedAvg
from sitefold.config.schema import FederationSettings
from sitefold.data.agreement import in_own_unit
from sitefold.data.names import counted
from sitefold.errors import RunError
from sitefold.files import write_json
from sitefold.metrics.by_class import means_by_class
from sitefold.metrics.score import Criterion, Score, metric_named, metric_names, overall, pooled
from sitefold.metrics.subgroups import pooled_subgroups
from sitefold.protocol.codes import NOTE_TEXT
from sitefold.protocol.messages import (
    Evaluate,
    Instruction,
    ModelInstruction,
    PersonalVersion,
    ReceivedScores,
    SavePersonalModel,
    ScoreReply,
    SiteFacts,
    TrainAlone,
)
from sitefold.runs.checkpoints import Best, DamagedFile, load_notes, load_tensors, save_tensors
from sitefold.runs.folder import FORMAT, GLOBAL, beside_global
from sitefold.server.aggregation import UpdateBuffer
from sitefold.server.federation import Exchange, Federation, GlobalModel
from sitefold.server.run import Run
from sitefold.tensors import to_weight


def score_final_model(federation: Federation) -> Iterator[Exchange]:
    """Score the final model, and store it with its scores at once, whatever happens to what follows."""
    run, model, schema = federation.run, federation.model, federation.run.progress.data_schema
    exchange = federation.ask_about(
        model, Evaluate, dict.fromkeys(federation.sites), round=run.progress.round, details=True, is_final=True
    )
    run.journal.emit("phase", text="scoring the final model")
    yield exchange
    undo_diverged_round(run, exchange)
    for site, reply in exchange.in_order().items():
        if not reply.scores.is_finite:
            exchange.refuse(site, "the loss on its test data is not finite")
    exchange.require_quorum("Scoring the final model")
    scores = record_scores(federation, exchange)
    _save_model(run, model, scores, run.folder.model)
    own = {site: score.curves() for site, score in scores.items() if score.states != score.slim().states}
    run.folder.curves.unlink(missing_ok=True)
    if curves := Score.total(scores[site] for site in own).curves():  # of the sites that sent histograms
        write_json(run.folder.curves, {"format": FORMAT, "round": run.progress.round, "pooled": curves, "sites": own})
    intervals = {site: score.intervals() for site, score in scores.items()}
    run.outcome.update(
        scores={site: score.figures() for site, score in scores.items()},
        final=summary_of(scores),
        confusion=schema and _confusion(exchange, schema.outputs),
        intervals={"final": pooled(scores).intervals(), "sites": intervals},
        subgroups=_subgroups(run, exchange, scores),
        by_class=means_by_class(pooled(scores), schema.classes if schema else None),
    )
    run.write_result("running")
    yield from _score_best_model(federation, scores)
    with suppress(DamagedFile):  # with no round, there is no best model
        run.outcome["intervals"]["best"] = load_notes(run.folder.best).get("intervals")


def _subgroups(run: Run, exchange: Exchange[ScoreReply], scores: Mapping[str, Score]) -> dict[str, Any] | None:
    """The pooled scores of `data.subgroups`. The user hears where they do not cover all of the test data."""
    found = pooled_subgroups({site: one.scores.subgroups for site, one in exchange.in_order().items()}, scores)
    found = {column: {} for column in run.settings.data.subgroups} | found
    total = sum(score.samples for score in scores.values())
    if found and not total:
        run.warn("data.subgroups does nothing in this run, which has no test scores.")
    for column, values in found.items():
        if missing := total - sum(one["samples"] for one in values.values()):
            run.warn(
                f"The scores by {column} leave out {counted(missing, 'test sample')}: their value is missing, or the "
                "rule of ten or a site's share.statistics withholds it."
            )
    return found if total and found else None


def _score_best_model(federation: Federation, final: Mapping[str, Score]) -> Iterator[Exchange]:
    """Give an earlier best model the details that its round's score lacks, if all the sites that scored it can."""
    run, model, progress = federation.run, federation.model, federation.run.progress
    best, is_scaled = run.best() or {}, progress.data_schema and progress.data_schema.scale
    if is_scaled or best.get("round") == progress.round:  # a scaled model's file is not in the form that travels
        return
    sites = best.get("sites", [])
    if not sites or not all(site in final and final[site].states for site in sites):  # a script's own figures have none
        return
    stored, notes = load_tensors(run.folder.best)
    model = replace(model, weights={key: to_weight(stored[key]) for key in model.weights})
    joined = {site: progress.joined_at_best.get(site, 0) for site in sites}
    versions = {site: PersonalVersion(round=number, best=number) for site, number in joined.items()}
    exchange = federation.ask_about(model, Evaluate, versions, round=progress.round, details=True)
    exchange.needed = 0
    run.journal.emit("phase", text="scoring the best model")
    yield exchange
    if len(scores := {site: one.scores.received for site, one in exchange.in_order().items()}) == len(sites):
        save_tensors(run.folder.best, stored, notes | _score_notes(scores))


def is_score_due(run: Run) -> bool:
    """Whether the sites score the last round's model: as `score_every` says, or if that round may have to be undone.

    So is a best model that was scored only because the run once ended there, for later ones must beat it.
    """
    progress = run.progress
    if progress.round % run.settings.federation.score_every == 0 or progress.suspect:
        return True
    return (run.best() or {}).get("round") == progress.round


def asked_for_scores(exchange: Exchange[ScoreReply]) -> bool:
    return all(one.is_scored for one in exchange.instructions.values() if isinstance(one, ModelInstruction))


def undo_diverged_round(run: Run, exchange: Exchange[ScoreReply]) -> None:
    """Undo the last round and stop, if the scores in this exchange show that the model diverged."""
    if not (progress := run.progress).round:
        return
    finite = {site: one.scores.is_finite for site, one in exchange.replies.items() if one.scores.received.samples}
    newly = [site for site, fine in finite.items() if not fine and progress.sites[site].scored_finite]
    if newly and (progress.suspect or not any(finite.values())):
        symptom = f"its loss at {', '.join(newly)} is not finite"
    elif progress.suspect and exchange.diverged and not exchange.quorate:
        symptom = f"training from it diverged at {', '.join(exchange.diverged)}"
    else:
        return
    rows = (progress.unscored or {}).get("sites", {})
    sizes = ", ".join(f"{site} {row['update_norm']:.3g}" for site, row in rows.items() if row.get("update_norm"))
    cause = f"{progress.suspect} is at fault: its update was enormous" if progress.suspect else "Training diverged"
    message = f"Round {progress.round} ruined the model: {symptom}. {cause}. The updates' norms: {sizes}."
    if run.undo_last_round():
        message += f" The run is set back to round {run.progress.round}, and --resume goes on from there."
    raise RunError(f"{message} A lower train.lr, train.clip or federation.max_update_norm can prevent this.")


def record_scores(federation: Federation, exchange: Exchange[ScoreReply]) -> dict[str, Score]:
    """Record the scores of the model that the sites received, which is the last finished round's. Keep it if best."""
    run, progress = federation.run, federation.run.progress
    federation.note_received(exchange)
    scores, validation = {}, {}
    for site, reply in exchange.in_order().items():
        scores[site], validation[site] = reply.scores.received, reply.scores.validation
        _record_facts(run, site, reply.facts, reply.scores)
    figures, own = overall(scores), {run.criterion.name}.union(*(score.sums for score in scores.values()))
    shown = [name for name in metric_names([figures]) if metric_named(name).brief or name in own]
    if figures or (asked_for_scores(exchange) and run.settings.data.holdout and not run.settings.privacy):
        run.journal.emit("score", round=progress.round, score=summary_of(scores), shown=shown)
    if line := progress.unscored:
        line["global"] = figures
        if validated := overall(validation):
            line["validation"] = validated
        for site, score in scores.items():
            line["sites"].setdefault(site, {"joined": False})["global"] = score.figures()
        run.journal.add_round(line)
        progress.unscored = None
        if _update_best(run, scores, validation):
            _save_model(run, federation.model, scores, run.folder.best)
    if run.settings.model.local and (best := run.best()) and best["round"] == progress.round:
        progress.joined_at_best = {site: record.last_joined for site, record in progress.sites.items()}
    return scores


def _record_facts(run: Run, site: str, facts: SiteFacts, scores: ReceivedScores) -> None:
    """Record what a site tells of its data and its set-up, and pass on what the user should hear."""
    record = run.progress.sites[site]
    record.scored_finite = scores.is_finite if scores.received.samples else record.scored_finite
    record.class_counts = facts.class_counts or record.class_counts
    record.test_samples, record.skipped_files = facts.test_samples, facts.skipped_files
    record.cut_texts, record.privacy, record.test_is_drawn = facts.cut_texts, facts.privacy, facts.test_is_drawn
    for name in (name for name, value in (scores.received.figures() or {}).items() if value is None):
        run.warn(f"At {site}, {name} was not finite. Check that site's test data, and the job's {name}.")
    setup = facts.setup
    setup.optimizer_elements = setup.optimizer_elements or record.setup.optimizer_elements
    record.setup = setup
    if setup.precision != setup.precision_asked:
        run.tell(f"This device cannot do {setup.precision_asked}: training in {setup.precision}.")
    for note in facts.notes:
        run.warn(NOTE_TEXT[note])
    if facts.skipped_files:
        run.tell(f"{site} skipped {facts.skipped_files} unreadable file(s); its log names them.")
    if facts.cut_texts:
        run.tell(f"{site} cut {counted(facts.cut_texts, 'text')} to data.max_length.")


def _update_best(run: Run, test: dict[str, Score], validation: dict[str, Score]) -> bool:
    """Whether the last finished round's model is the best so far. Where nothing chooses, the last one is."""
    progress = run.progress
    if run.settings.privacy:  # no round has a score to choose by
        progress.best = None
        return True
    if progress.rules.best_on_validation and not run.settings.validates():
        return bool(overall(test))
    scores = validation if progress.rules.best_on_validation else test
    by, figures = run.criterion, overall(scores)
    if figures and run.job.settings.model.best_by and by.name not in figures:
        run.warn(
            f"No site reported {by.name}, so the loss chose the best model in its place. A site's validation data may "
            "have one class only, or the site may not share class counts."
        )
    if is_best := _beats(scores, progress.best, by):
        kept = {site: score.slim() for site, score in scores.items()}
        progress.best = Best(round=progress.round, scores=kept, figures=figures)
    return is_best


def _save_model(run: Run, model: GlobalModel, scores: Mapping[str, Score], path: Path) -> None:
    schema = run.progress.data_schema.to_notes() if run.progress.data_schema else {}
    base = {"base_hash": run.progress.base_hash} if run.progress.base_hash else {}
    weights = in_own_unit(model.state_dict(), run.progress.data_schema)
    notes = {"round": run.progress.round, "threshold": run.settings.model.threshold}
    save_tensors(path, weights, notes | _score_notes(scores) | schema | base)


def _score_notes(scores: Mapping[str, Score]) -> dict[str, Any]:
    return {"score": summary_of(scores), "intervals": pooled(scores).intervals()}


def summary_of(scores: Mapping[str, Score]) -> dict[str, Any] | None:
    """The figures over all these sites' test data, and whose data that is."""
    figures = overall(scores)
    return figures and figures | {"sites": [site for site, score in scores.items() if score.samples]}


def _beats(new: Mapping[str, Score], best: Best | None, by: Criterion) -> bool:
    """Whether these scores beat the best, on the sites that scored both: a hard site's absence makes no model best."""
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


def _confusion(exchange: Exchange[ScoreReply], outputs: int) -> dict[str, Any] | None:
    """The sum of the confusion matrices of the sites that share theirs."""
    sharing = {site: cells for site, one in exchange.in_order().items() if (cells := one.scores.confusion) is not None}
    counts: Counter[tuple[int, int]] = Counter()
    for cells in sharing.values():
        counts.update({(true, guess): count for true, guess, count in cells if max(true, guess) < outputs})
    return {"sites": list(sharing), "counts": [[*cell, n] for cell, n in sorted(counts.items())]} if counts else None


# Each site's own models. With `model.local`, only a site can put its last and its best model together.


def save_personal_models(federation: Federation) -> Iterator[Exchange]:
    """Have each site save its own last and best model."""
    run, model, folder = federation.run, federation.model, federation.run.folder
    last, best = run.progress.round, (run.best() or {}).get("round")
    run.journal.emit("phase", text="each site saves its own model")
    joined = {site: record.last_joined for site, record in run.progress.sites.items()}
    files = [folder.model.name, folder.best.name] if best == last else [folder.model.name]
    yield from _hand_over(federation, model, last, joined, files)
    if best is not None and best != last:
        stored = load_tensors(folder.best)[0]
        model = replace(model, weights={key: to_weight(stored[key]) for key in model.weights})
        yield from _hand_over(federation, model, best, run.progress.joined_at_best, [folder.best.name])


def _hand_over(
    federation: Federation, model: GlobalModel, of_round: int, joined: dict[str, int], files: list[str]
) -> Iterator[Exchange]:
    run, versions = federation.run, {site: PersonalVersion(round=joined[site]) for site in federation.sites}
    last = run.progress.round
    exchange = federation.ask_about(model, SavePersonalModel, versions, round=last, model_round=of_round, files=files)
    yield exchange
    exchange.require_quorum("Saving the sites' own models")
    for site in exchange.answers:
        run.progress.sites[site].saved += files
    for site, cause in exchange.faults.items():
        run.warn(f"{site} has not saved its own {' and '.join(files)}: {cause}. --resume asks it again.")


def compare_alone(federation: Federation) -> Iterator[Exchange]:
    """Have each site train alone from the first weights, and score those models beside the global one."""
    run, sites = federation.run, list(federation.run.outcome["scores"])
    table: dict[str, Any] = {GLOBAL: run.outcome["scores"]}
    models = dict.fromkeys(sites, GlobalModel.of(federation.model.layout, load_tensors(run.checkpoints.start)[0]))
    yield from _train_alone(federation, models)
    for owner, model in models.items():
        at = [owner] if model.layout.personal else sites  # no other site has the owner's tensors of model.local
        run.journal.emit("phase", text=f"scoring the model of {owner}{' at every site' if at == sites else ''}")
        personal = PersonalVersion(series="alone", round=run.progress.sites[owner].rounds_joined)
        versions = dict.fromkeys(at, personal)
        exchange = federation.ask_about(model, Evaluate, versions, round=run.progress.round, is_global=False)
        exchange.needed = 1
        yield exchange
        table[beside_global(owner)] = {site: one.scores.received.figures() for site, one in exchange.in_order().items()}
    run.outcome["comparison"] = table


def _train_alone(federation: Federation, models: dict[str, GlobalModel]) -> Iterator[Exchange]:
    """Train each site's model for as many rounds as the site joined. A site that misses one is dropped."""
    records = federation.run.progress.sites
    for number in range(1, federation.run.progress.round + 1):
        if not (sites := [site for site in models if number <= records[site].rounds_joined]):
            return
        federation.run.journal.emit("phase", text=f"training each site alone, round {number}")
        personal = PersonalVersion(series="alone", round=number - 1)
        fields = {"round": number, "last_joined": number - 1, "keep_from": number}
        instructions: dict[str, Instruction[ScoreReply]] = {}
        for site in sites:
            info = federation.model_info(site, models[site], personal)
            instructions[site] = federation.instruct(site, TrainAlone, model=info, **fields)
        exchange = federation.exchange(instructions)
        exchange.tensors = {site: federation.outgoing(models[site], [site])[site] for site in sites}
        exchange.needed = 0
        updates = UpdateBuffer(exchange, models, FederationSettings())
        yield exchange
        for site, reply in exchange.replies.items():
            records[site].privacy = reply.facts.privacy
        for site in exchange.answers:
            models[site] = updates.combine(FedAvg([], federation.settings), [site])
        for site in exchange.faults:
            del models[site]
        exchange.release()
