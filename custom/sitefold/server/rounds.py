"""A round of training: the global model goes out, sites score it and train, and their updates become the next one."""

import random
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sitefold.algorithms.base import Strategy, load_client_algorithm
from sitefold.algorithms.chain import UP, Chain
from sitefold.config.algorithms import ALGORITHMS
from sitefold.config.schema import FederationSettings
from sitefold.data.names import some_of
from sitefold.errors import InputError, RunError
from sitefold.metrics.score import Amount, Score, finite
from sitefold.privacy.announcement import Announcement
from sitefold.protocol.messages import EXTRA, MOVED, Instruction, Reply
from sitefold.runs import audit
from sitefold.runs.checkpoints import Checkpoint, Progress
from sitefold.seeds import derive_seed
from sitefold.server.aggregation import UpdateBuffer
from sitefold.server.federation import Exchange, Federation
from sitefold.server.liveness import TOO_SLOW
from sitefold.server.run import Run
from sitefold.server.scoring import Evaluate, ScoreReply, check_the_model_sent, take_scores
from sitefold.tensors import Weights, under_prefix, with_prefix

if TYPE_CHECKING:
    from sitefold.client.site import Site, Work
    from sitefold.server.secure_sum import SecureUpdateBuffer

STUCK = (
    "no weight changed at any site, although they trained. Check that the loss depends on the model's parameters, "
    "that the optimizer holds them, and that the learning rate is not too small."
)


class TrainReply(ScoreReply):
    samples: int = 0  # the update's weight
    steps: Amount | None = None  # a script does not tell
    stuck: bool = False  # it trained, and no parameter changed
    moved: Mapping[str, bool] = {}  # as `Layout.unfrozen`, for base tensors that this update changes
    finished: bool = False  # train.max_steps is reached, or
    budget_is_spent: bool = False
    announcement: Announcement | None = None  # with secure aggregation, in place of the update
    train_loss: float | None = None
    local: Score = Score()  # of the site's model after training


class Train(Instruction):
    kind: str = "train"
    flare_task, reply = "train", TrainReply
    series: ClassVar[str] = "round"  # under which a site keeps its state
    origin: str = ""  # names the weights that this round starts from
    last_joined: int = 0  # the round whose site state to go on from
    keep_from: int = 0  # the oldest round that the server has a checkpoint of

    def answer(self, site: "Site", tensors: Weights) -> "LocalRound":
        if site.settings.federation.secure_aggregation:  # the site's own settings say so, whatever the server asks
            from sitefold.server.secure_sum import MaskedRound

            return MaskedRound(site, self, tensors)
        return LocalRound(site, self, tensors)


# The server's half


def rounds(federation: Federation, strategy: Strategy) -> Iterator[Exchange]:
    run, settings = federation.run, federation.settings.federation
    if run.progress.stopped_by == "patience" and not _out_of_patience(run.progress, settings):
        run.progress.stopped_by = None
    if settings.weighting != "samples" and settings.strategy not in ALGORITHMS:
        run.tell(f"federation.weighting counts only if {settings.strategy} reads update.weight, not update.samples.")
    while (progress := run.progress).round < settings.rounds and not progress.stopped_by:
        exchange, inbox = _open_round(federation, strategy)
        yield exchange
        check_the_model_sent(run, exchange)
        _note_spending(run, exchange)
        exchange.require_quorum(f"Round {exchange.round}")
        yield from inbox.settle()
        exchange.require_quorum(f"Round {exchange.round}")
        if not inbox.has_updates:
            progress.stopped_by = _why_finished(progress)
            return
        take_scores(federation, exchange)
        _aggregate(federation, strategy, exchange, inbox)
    if federation.settings.train.script and run.progress.round and not run.progress.learned:
        raise RunError(f"The script learned nothing: in every round {STUCK}")
    if run.progress.round and not run.progress.learned and federation.settings.data.time:
        raise InputError("No site has met a patient with the event, so nothing was learned. Check data.event.")


def _open_round(federation: Federation, strategy: Strategy) -> "tuple[Exchange, UpdateBuffer | SecureUpdateBuffer]":
    """Choose the sites that train. The others only score the model."""
    run, model, settings = federation.run, federation.model, federation.settings.federation
    progress = run.progress
    number, able = progress.round + 1, [site for site, record in progress.sites.items() if not record.finished]
    count = min(settings.sites_per_round or len(able), len(able))
    trainers = random.Random(derive_seed(run.settings.seed, "sites", number)).sample(able, count)
    fields = {"round": number, "origin": progress.origin, "keep_from": run.checkpoints.oldest_kept(progress.round)}
    instructions = {
        site: federation.instruct(site, Train, model, last_joined=record.last_joined, **fields)
        if site in trainers
        else federation.instruct(site, Evaluate, model, round=number)
        for site, record in progress.sites.items()
    }
    exchange, extras = federation.exchange(instructions, model, trainers), with_prefix(EXTRA, strategy.broadcast())
    for site in exchange.quorum_sites:
        exchange.tensors[site] |= extras
    exchange.accepted = partial(_announce, run)
    run.journal.emit("round", round=number, trainers=trainers)
    if settings.secure_aggregation:
        from sitefold.server.secure_sum import SecureUpdateBuffer

        return exchange, SecureUpdateBuffer(exchange, federation)
    if settings.min_sites:  # a site with no steps left has done its part
        exchange.needed = min(exchange.needed, max(0, settings.min_sites - (len(progress.sites) - len(able))))
    return exchange, UpdateBuffer(exchange, dict.fromkeys(exchange.quorum_sites, model), settings)


def _announce(run: Run, site: str, reply: Reply) -> None:
    if isinstance(reply, TrainReply):
        seconds = reply.seconds.get("train", 0.0)
        run.journal.emit("update", site=site, round=reply.round, score=reply.local.figures(), seconds=seconds)


def _note_spending(run: Run, exchange: Exchange) -> None:
    """Also that of an update which is then refused, or of a round that fails."""
    for site, reply in exchange.replies.items():
        record = run.progress.sites[site]
        record.privacy = reply.privacy
        if site in exchange.quorum_sites and reply.budget_is_spent:
            record.budget_is_spent = True
            run.warn(f"{site} has spent its privacy budget in round {exchange.round}, and trains no more.")


def _out_of_patience(progress: Progress, federation: FederationSettings) -> bool:
    """The last round's model is not yet scored."""
    return bool(federation.patience and progress.best and progress.round - progress.best.round > federation.patience)


def _why_finished(progress: Progress) -> Literal["max_steps", "the privacy budget"]:
    return "the privacy budget" if any(record.budget_is_spent for record in progress.sites.values()) else "max_steps"


def _aggregate(
    federation: Federation, strategy: Strategy, exchange: Exchange, inbox: "UpdateBuffer | SecureUpdateBuffer"
) -> None:
    run, settings, started = federation.run, federation.settings.federation, time.monotonic()
    before = federation.model
    federation.model = federation.broadcast.advance(before, inbox.combine(strategy, list(exchange.instructions)))
    exchange.release()
    suspect = inbox.suspect(before)
    moved = [key for key in federation.model.layout.unfrozen if key in before.base]
    _remark(run, exchange, list(inbox.norms), moved, suspect)
    progress = _progress_after(run.progress, exchange, inbox.norms, started)
    progress.layout, progress.suspect = asdict(federation.model.layout), suspect
    del before
    if all(record.finished for record in progress.sites.values()):
        progress.stopped_by = _why_finished(progress)
    elif _out_of_patience(progress, settings):
        progress.stopped_by = "patience"
    run.save(Checkpoint(progress, federation.model.weights, strategy.state_dict(), federation.broadcast.unsent))
    took_part = {"sites": {site: progress.sites[site].train_samples for site in inbox.norms}, "missed": exchange.faults}
    sha256 = federation.model.sha256(progress.labels)
    audit.write(run.folder, "round", round=progress.round, **took_part, model_sha256=sha256)
    if progress.stopped_by and progress.round < settings.rounds:
        run.tell(f"Stopping after round {progress.round}: {progress.stopped_by} is reached.")


def _progress_after(before: Progress, exchange: Exchange, norms: Mapping[str, float], began: float) -> Progress:
    """A copy: if this round cannot be saved, the result must still describe the last one that was.

    `norms` are those of the updates that counted, and `began` is when their aggregation did.
    """
    progress = before.model_copy(deep=True)
    progress.round, progress.origin = exchange.round, uuid.uuid4().hex
    rows: dict[str, Any] = {}
    is_cox = progress.labels and progress.labels.task == "survival"
    for site, answer in exchange.in_order():
        reply, record, joined = answer.reply, progress.sites[site], site in norms
        sent, received = answer.size * joined, exchange.downloads.get(site, 0)
        record.bytes_sent += sent
        record.bytes_received += received
        rows[site] = {"joined": joined, "seconds": reply.seconds, "bytes_sent": sent, "bytes_received": received}
        record.finished |= site in exchange.quorum_sites and reply.finished
        if joined:
            record.train_samples, record.last_joined = reply.samples, progress.round
            record.rounds_joined += 1
            progress.learned |= not reply.stuck and not (is_cox and reply.train_loss is None)  # as with no event
            rows[site] |= {"local": reply.local.figures(), "train_loss": finite(reply.train_loss)}
            rows[site] |= {"steps": reply.steps or 0, "update_norm": finite(norms[site])}
    now = time.monotonic()
    timing = {"seconds": round(now - exchange.started, 3), "aggregate_seconds": round(now - began, 3)}
    progress.unscored = {"round": progress.round, **timing, "global": None, "sites": rows, "missed": exchange.faults}
    return progress


def _remark(run: Run, exchange: Exchange, counted: list[str], moved: list[str], suspect: str | None) -> None:
    """What the user should hear about a round that went through."""
    if counted and all(exchange.answers[site].reply.stuck for site in counted):
        run.warn(f"Warning: in round {exchange.round} {STUCK}")
    if moved:
        run.tell(f"Held to be fixed, these moved in round {exchange.round} and are shared from now: {some_of(moved)}.")
    if suspect and len(counted) > 1:
        run.warn(f"Warning: in round {exchange.round} the update of {suspect} dwarfed the model and all the others.")
    for site, cause in exchange.faults.items():
        missed = exchange.round - run.progress.sites[site].last_joined
        if cause in TOO_SLOW and missed >= min(2, run.job.settings.federation.rounds):
            run.warn(
                f"Warning: {site} is too slow for federation.round_timeout, and round after round goes without it."
            )
    for site in counted:
        had, has = run.progress.sites[site].train_samples, exchange.answers[site].reply.samples
        if had not in (None, has) and not run.job.settings.train.script:
            run.warn(f"Since round {exchange.round}, {site} has {has:,} training samples; it had {had:,}.")


# A site's half


class LocalRound:
    """From the received weights to the update sent. Whoever trains does so in between. All of it is collective.

    A round alone is not `observed`: it is plain FedAvg, is neither scored nor logged, and saves no steps.
    """

    def __init__(self, site: "Site", instruction: Train, tensors: Weights) -> None:
        self._site, self.instruction, self.round_state = site, instruction, site.state.round_state(instruction)
        self.sent, self.observed = False, instruction.series == "round"
        federation = site.settings.federation if self.observed else FederationSettings()
        extras = site.ranks.share(under_prefix(EXTRA, tensors))
        self.model = model = site.load(instruction, tensors)
        self._scores = site.score_received(instruction) if self.observed else {}
        self._began = time.monotonic()
        settings = site.settings.model_copy(update={"federation": federation})
        self._half = half = load_client_algorithm(federation.strategy)(settings)
        self._chain = Chain(UP, federation, model.layout.parameters)
        kept = site.ranks.share(self.round_state.kept(half.keeps)) if half.keeps else {}
        pull, offset = half.correction(extras, kept)
        model.access.correct_gradients(pull, offset or None, model.layout.own)  # first: a pull is to the global model
        model.access.load(site.ranks.stream(self._chain.resume(self.round_state.kept, model.received)))
        model.access.reset_optimizer()

    def send(self, work: "Work") -> None:
        self.finish(work)
        self.hand_in(work.engine_state)

    def finish(self, work: "Work") -> TrainReply:
        """Take the update and score the model. Nothing is stored or sent before `hand_in`."""
        site, self.sent = self._site, True
        site.seconds["train"] = time.monotonic() - self._began
        change = self.model.take_change()
        with site.timed("evaluate"):
            local = site.learner.evaluate(confusion=False).score if self.observed else Score()
        learned = {key: change.shared[key] for key in self.model.layout.parameters if site.ranks.first}
        stuck = work.could_learn and not change.base and not any(delta.any() for delta in learned.values())
        wire: Weights = {}
        keep: Weights = {}
        if site.ranks.first:
            extras, kept = self._half.finish(learned, work.lrs or ())
            wire, keep = self._chain.encode(change.shared)
            wire |= with_prefix(EXTRA, extras) | with_prefix(MOVED, change.base)
            keep |= with_prefix(self._half.keeps or "", kept)
        del self._half  # it may hold tensors of the model's size, and this object outlives its round
        reply = TrainReply(
            round=self.instruction.round,
            local=local,
            samples=work.samples,
            steps=None if work.lrs is None else len(work.lrs),
            stuck=stuck,
            moved=change.trainable,
            finished=work.finished,
            budget_is_spent=work.budget_is_spent,
            train_loss=work.loss,
            **self._scores,
            **site.facts(details=False),
        )
        self._finished = reply, wire, keep, change.own
        return reply

    def hand_in(self, engine_state: Weights | None) -> None:
        """What the next round needs is stored first, since the ranks may be ended as soon as the reply is out."""
        reply, wire, keep, own = self._finished
        del self._finished
        self.round_state.keep(keep, engine_state)
        if self.model.layout.own:
            self._site.state.keep_own(own, self.instruction)
        self._send(reply, wire)

    def _send(self, reply: TrainReply, wire: Weights) -> None:
        self._site.reply(reply, wire)
