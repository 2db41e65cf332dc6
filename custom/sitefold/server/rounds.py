"""The order of a run, and its loop of rounds: the model goes out, sites train, and their updates become the next one.

Each function yields the exchanges that it needs, and goes on when they have been carried out. Nothing here knows how.
"""

import random
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from sitefold.algorithms.base import Algorithm, Strategy
from sitefold.config.schema import FederationSettings, Settings
from sitefold.data.names import some_of
from sitefold.data.statistics import Statistics, side_by_side
from sitefold.errors import InputError, RunError
from sitefold.files import timestamp, write_json
from sitefold.metrics.score import finite
from sitefold.plugins import Target
from sitefold.protocol.messages import EXTRA, Evaluate, Instruction, Reply, ScoreReply, Train, TrainReply
from sitefold.protocol.statistics import CountIntoBins, Describe
from sitefold.runs.checkpoints import Checkpoint, Progress
from sitefold.runs.journal import write_audit
from sitefold.seeds import derive_seed
from sitefold.server.aggregation import UpdateBuffer, train_replies
from sitefold.server.cohort import gather_cohort
from sitefold.server.cross_validation import cross_validate
from sitefold.server.federation import Exchange, Federation
from sitefold.server.joining import admit_newcomers
from sitefold.server.liveness import TOO_SLOW
from sitefold.server.run import Run, StatisticsRun
from sitefold.server.scoring import (
    asked_for_scores,
    compare_alone,
    is_score_due,
    record_scores,
    save_personal_models,
    score_final_model,
    undo_diverged_round,
)
from sitefold.server.startup import start_run
from sitefold.tensors import with_prefix

if TYPE_CHECKING:  # only a job with a secure sum imports its cryptography
    from sitefold.server.secure_sum import SecureUpdateBuffer

    Updates = UpdateBuffer | SecureUpdateBuffer

RUNS = {"training": Run, "statistics": StatisticsRun}  # by the request's purpose
_NO_CHANGE = (
    "no weight changed at any site, although they trained. Check that the loss depends on the model's parameters, "
    "that the optimizer holds them, and that the learning rate is not too small."
)


def all_exchanges(federation: Federation, connected: Sequence[str]) -> Iterator[Exchange]:
    """A run from end to end. Each exchange must be carried out before the next is asked for."""
    if federation.run.request.purpose == "statistics":
        yield from _gather_statistics(federation, connected)
        return
    yield from fit(federation, connected)
    yield from gather_cohort(federation)
    if federation.model.layout.personal:
        yield from save_personal_models(federation)
    if federation.settings.federation.compare_alone:
        yield from compare_alone(federation)
    if federation.settings.federation.cross_validation:
        yield from cross_validate(federation, fit)


def fit(federation: Federation, connected: Sequence[str]) -> Iterator[Exchange]:
    """From the sites' agreement to the final model and its scores. Each fold of a cross-validation does it again."""
    strategy = yield from start_run(federation, connected)
    if (schema := federation.run.progress.data_schema) and schema.design:
        from sitefold.server.exact_fit import fit_exactly  # only then is SciPy needed

        yield from fit_exactly(federation)
    else:
        yield from train_rounds(federation, strategy)
    yield from score_final_model(federation)


def train_rounds(federation: Federation, strategy: Strategy) -> Iterator[Exchange]:
    """The rounds of training that the run has left."""
    run, settings = federation.run, federation.settings.federation
    if run.progress.stopped_by == "patience" and not _out_of_patience(run.progress, settings):
        run.progress.stopped_by = None
    if settings.weighting != "samples" and not isinstance(strategy, Algorithm):
        run.tell(f"federation.weighting counts only if {settings.strategy} reads update.weight, not update.samples.")
    yield from admit_newcomers(federation)
    while (progress := run.progress).round < settings.rounds and not progress.stopped_by:
        exchange, updates = _open_round(federation, strategy)
        yield exchange  # the sites score the model, train, and send their updates
        undo_diverged_round(run, exchange)
        _record_privacy_spent(run, exchange)
        exchange.require_quorum(f"Round {exchange.round}")
        yield from updates.settle()  # which may refuse some, or lead a secure sum
        exchange.require_quorum(f"Round {exchange.round}")
        if not updates.has_updates:
            progress.stopped_by = _reason_to_stop(progress)
            return
        record_scores(federation, exchange)  # those of the model that went out, which is the last round's
        _aggregate(federation, strategy, exchange, updates)
    if run.progress.round and not run.progress.learned:
        if federation.settings.train.script:
            raise RunError(f"The script learned nothing: in every round {_NO_CHANGE}")
        if federation.settings.data.time:
            raise InputError("No site has met a patient with the event, so nothing was learned. Check data.event.")


def _open_round(federation: Federation, strategy: Strategy) -> "tuple[Exchange[ScoreReply], Updates]":
    """Choose the sites that train, and make their instructions. The others only score the model."""
    run, model, settings = federation.run, federation.model, federation.settings.federation
    progress = run.progress
    number = progress.round + 1
    unfinished = [site for site, record in progress.sites.items() if not record.finished]
    trainers = _choose_trainers(run, unfinished, number)
    ahead = _choose_trainers(run, unfinished, number + 1) if settings.overlap and number < settings.rounds else []
    fields = {"round": number, "origin": progress.origin, "keep_from": run.checkpoints.oldest_kept(progress.round)}
    is_scored = is_score_due(run)
    fields |= {"has_site_part": isinstance(strategy, Algorithm), "is_scored": is_scored}
    instructions: dict[str, Instruction[ScoreReply]] = {}
    for site, record in progress.sites.items():
        info = federation.model_info(site, model)
        if site in trainers:
            own = {"model": info, "last_joined": record.last_joined, "trains_next": site in ahead}
            instructions[site] = federation.instruct(site, Train, **own, **fields)
        else:
            instructions[site] = federation.instruct(site, Evaluate, model=info, round=number, is_scored=is_scored)
    exchange, extras = federation.exchange(instructions, model, trainers), with_prefix(EXTRA, strategy.broadcast())
    for site in exchange.quorum_sites:
        exchange.tensors[site] |= extras
    exchange.accepted = partial(_report_update, run)
    run.journal.emit("round", round=number, trainers=trainers, sites=federation.sites)
    if settings.secure_aggregation:
        from sitefold.server.secure_sum import SecureUpdateBuffer

        return exchange, SecureUpdateBuffer(exchange, federation)
    if settings.min_sites:  # a site with no steps left has done its part
        exchange.needed = min(exchange.needed, max(0, settings.min_sites - (len(progress.sites) - len(unfinished))))
    return exchange, UpdateBuffer(exchange, dict.fromkeys(exchange.quorum_sites, model), settings)


def _sat_out(settings: Settings, site: str, number: int) -> bool:
    """Whether the site had no part in this round of the run that is being replayed."""
    return site in settings.sites and settings.sites[site].train.replay[number - 1 : number] == [0]


def _choose_trainers(run: Run, unfinished: list[str], number: int) -> list[str]:
    count = min(run.settings.federation.sites_per_round or len(unfinished), len(unfinished))
    chosen = random.Random(derive_seed(run.settings.seed, "sites", number)).sample(unfinished, count)
    return [site for site in chosen if not _sat_out(run.settings, site, number)]


def _report_update(run: Run, site: str, reply: Reply) -> None:
    if isinstance(reply, TrainReply):
        figures = {"score": reply.local.figures(), "train_loss": finite(reply.training.train_loss)}
        run.journal.emit("update", site=site, round=reply.round, seconds=reply.seconds.get("train", 0.0), **figures)


def _record_privacy_spent(run: Run, exchange: Exchange[ScoreReply]) -> None:
    """Record each site's privacy budget, also for an update which is then refused, or of a round that fails."""
    for site, reply in exchange.replies.items():
        record = run.progress.sites[site]
        record.privacy = reply.facts.privacy
        if isinstance(reply, TrainReply) and reply.training.budget_is_spent:
            record.budget_is_spent = True
            run.warn(f"{site} has spent its privacy budget in round {exchange.round}, and trains no more.")


def _out_of_patience(progress: Progress, federation: FederationSettings) -> bool:
    """Whether to stop early. The last round's model is not yet scored."""
    return bool(federation.patience and progress.best and progress.round - progress.best.round > federation.patience)


def _reason_to_stop(progress: Progress) -> Literal["max_steps", "the privacy budget"]:
    return "the privacy budget" if any(record.budget_is_spent for record in progress.sites.values()) else "max_steps"


def _aggregate(federation: Federation, strategy: Strategy, exchange: Exchange[ScoreReply], updates: "Updates") -> None:
    """Make the next global model of a round's updates, and save its checkpoint."""
    run, settings, started = federation.run, federation.settings.federation, time.monotonic()
    before = federation.model
    federation.advance(updates.combine(strategy, list(exchange.instructions)))
    exchange.release()
    suspect = updates.suspect(before)
    moved = [key for key in federation.model.layout.unfrozen if key in before.base]
    _report_round(run, exchange, list(updates.norms), moved, suspect)
    progress = _progress_after(run.progress, exchange, updates.norms, started)
    progress.layout, progress.suspect = federation.model.layout, suspect
    del before
    if all(record.finished for record in progress.sites.values()):
        progress.stopped_by = _reason_to_stop(progress)
    elif asked_for_scores(exchange) and _out_of_patience(progress, settings):
        progress.stopped_by = "patience"
    run.save(Checkpoint(progress, federation.model.weights, strategy.state_dict(), federation.broadcast.unsent))
    samples = {site: progress.sites[site].train_samples for site in updates.norms}
    sha256 = federation.model.sha256(progress.data_schema)
    write_audit(run.folder, "round", round=progress.round, sites=samples, missed=exchange.faults, model_sha256=sha256)
    if progress.stopped_by and progress.round < settings.rounds:
        run.tell(f"Stopping after round {progress.round}: {progress.stopped_by} is reached.")


def _progress_after(
    before: Progress, exchange: Exchange[ScoreReply], norms: Mapping[str, float], began: float
) -> Progress:
    """The progress after a round, as a copy: if it cannot be saved, the result must describe the last one that was.

    `norms` are those of the updates that counted, and `began` is when their aggregation did.
    """
    progress = before.model_copy(deep=True)
    progress.round, progress.origin = exchange.round, uuid.uuid4().hex
    rows: dict[str, Any] = {}
    is_cox = progress.data_schema and progress.data_schema.task == Target.EVENT
    for site, reply in exchange.in_order().items():
        record, joined = progress.sites[site], site in norms
        sent, received = exchange.answers[site].size if joined else 0, exchange.downloads.get(site, 0)
        record.bytes_sent += sent
        record.bytes_received += received
        rows[site] = {"joined": joined, "seconds": reply.seconds, "bytes_sent": sent, "bytes_received": received}
    for site, update in train_replies(exchange).items():
        record, training = progress.sites[site], update.training
        record.finished |= training.finished
        if site in norms:
            record.train_samples, record.last_joined = training.samples, progress.round
            so_far = record.steps if record.rounds_joined else 0
            record.steps = None if so_far is None or training.steps is None else so_far + training.steps
            record.rounds_joined += 1
            met_no_event = is_cox and training.train_loss is None
            progress.learned |= not training.stuck and not met_no_event
            rows[site] |= {"local": update.local.figures(), "train_loss": finite(training.train_loss)}
            rows[site] |= {"steps": training.steps or 0, "update_norm": finite(norms[site])}
            rows[site] |= training.model_dump(include={"reach", "checks"}, exclude_none=True)
    now = time.monotonic()
    timing = {"seconds": round(now - exchange.started, 3), "aggregate_seconds": round(now - began, 3)}
    progress.unscored = {"round": progress.round, **timing, "global": None, "sites": rows, "missed": exchange.faults}
    return progress


def _report_round(
    run: Run, exchange: Exchange[ScoreReply], combined: list[str], moved: list[str], suspect: str | None
) -> None:
    """Tell the user what is worth knowing about a round that went through."""
    replies = train_replies(exchange)
    if combined and all(replies[site].training.stuck for site in combined):
        run.warn(f"Warning: in round {exchange.round} {_NO_CHANGE}")
    if moved:
        run.tell(f"These frozen tensors moved in round {exchange.round}, and are shared from now on: {some_of(moved)}.")
    if suspect and len(combined) > 1:
        run.warn(f"Warning: in round {exchange.round} the update of {suspect} dwarfed the model and all the others.")
    for site, cause in exchange.faults.items():
        record = run.progress.sites[site]
        missed = exchange.round - max(record.last_joined, record.first_round - 1)
        if cause in TOO_SLOW and missed >= min(2, run.job.settings.federation.rounds):
            run.warn(f"Warning: {site} is too slow for federation.round_timeout, and the rounds go on without it.")
    for site in combined:
        had, has = run.progress.sites[site].train_samples, replies[site].training.samples
        if had not in (None, has) and not run.job.settings.train.script:
            run.warn(f"Since round {exchange.round}, {site} has {has:,} training samples; it had {had:,}.")


def _gather_statistics(federation: Federation, connected: Sequence[str]) -> Iterator[Exchange]:
    """Ask the sites for their statistics and histograms, and write statistics.json."""
    run = federation.run
    run.open(connected)
    first = federation.ask(federation.sites, Describe)
    run.journal.emit("phase", text="the sites read their data")
    yield first
    first.require_quorum("`sitefold stats`")
    totals = {site: reply.totals for site, reply in first.in_order().items()}
    columns = side_by_side({site: reply.columns for site, reply in first.in_order().items()}, totals)
    wanted: dict[str, dict[str, list[float]]] = {}
    for key, column in columns.items():
        for site, figures in column.sites.items():
            if column.edges and figures.mean is not None and figures.histogram is None:
                wanted.setdefault(site, {})[key] = column.edges
    if wanted:
        second = federation.exchange({s: federation.instruct(s, CountIntoBins, edges=e) for s, e in wanted.items()})
        second.needed = max(0, first.needed - (len(totals) - len(wanted)))
        run.journal.emit("phase", text="the sites count their data into bins")
        yield second
        second.require_quorum("`sitefold stats`")
        for site, reply in second.in_order().items():
            for key, edges in wanted[site].items():
                if len(counts := reply.histograms.get(key, [])) == len(edges) + 1:
                    columns[key].sites[site].histogram = counts
    found = list(columns.values())
    whole = Statistics(job=run.job.name, time=timestamp(), sites=totals, missed=first.faults, columns=found)
    write_json(run.folder.statistics, whole.model_dump())
