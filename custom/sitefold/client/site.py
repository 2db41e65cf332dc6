"""A site's answer to each instruction, on every rank. Only rank 0 has a link to the server, and the tensors sent."""

import gc
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from sitefold.algorithms.base import ServerOnly, load_algorithm
from sitefold.algorithms.update_steps import UP, Chain
from sitefold.client import startup
from sitefold.client.cases import write_cases
from sitefold.client.consistency import check_consistent
from sitefold.client.folds import next_fold
from sitefold.client.learner import ExactLearner, FoldLearner, Learner, PrivateLearner, TrainResult
from sitefold.client.link import Link
from sitefold.client.model import Change, SiteModel
from sitefold.client.sharing import shared_facts, withhold_scores
from sitefold.client.state import SiteState
from sitefold.config.checks import check_own_code
from sitefold.config.defaults import with_defaults
from sitefold.config.requirements import check_peers
from sitefold.config.schema import FederationSettings
from sitefold.errors import InputError, NotShared, ProtocolError
from sitefold.metrics.score import Score
from sitefold.plugins import is_own
from sitefold.protocol import messages
from sitefold.protocol.cohort import CountLifeTables, DescribeCohort
from sitefold.protocol.kinds import parse_instruction
from sitefold.protocol.messages import (
    EXTRA,
    MOVED,
    ReceivedScores,
    Reply,
    RunInfo,
    ScoreReply,
    SiteFacts,
    Train,
    TrainReply,
)
from sitefold.protocol.secure_sum import SecureSumPhase
from sitefold.protocol.statistics import CountIntoBins, Describe
from sitefold.protocol.summaries import AgreedSchema
from sitefold.runs.checkpoints import save_site_model
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.spec import SiteSpec
from sitefold.runtime.stalls import note_step
from sitefold.tensors import Weights, under_prefix, with_prefix

_IDLE_TICK = 5.0
_LARGE_MODEL = 10**6  # numbers


class Site:
    """One site of a federation, as each of its ranks runs it. Every method is collective."""

    def __init__(self, spec: SiteSpec, ranks: Ranks, link: Link | None, learner: Learner) -> None:
        self.spec, self.settings, self.ranks, self.link, self.learner = spec, spec.settings, ranks, link, learner
        self.state = SiteState(spec.folder, ranks)
        self.seconds: dict[str, float] = {}  # spent on the present instruction, by activity
        self._began = time.monotonic()
        self._first_said: dict[str, object] = {}
        self._model: SiteModel | None = None
        self._has_loaded = False
        self._whole_run = spec
        self._left_out: str | None = None

    def rounds(self) -> Iterator["LocalRound"]:
        """Answer the server until the run is over. Yields each round to train; the caller trains, and calls `send`."""
        for instruction, tensors in self.instructions():
            if not isinstance(instruction, Train):
                self.answer(instruction, tensors)
                continue
            yield (local := LocalRound(self, instruction, tensors))
            local.check_sent()
            del local  # it holds the model, which a fold replaces

    def instructions(self) -> Iterator[tuple[messages.Instruction, Weights]]:
        """Yield each checked instruction with its tensors, until the run is over. The caller replies to each."""
        link, ranks = self.link, self.ranks
        while True:
            # The wait for the server has no bound, and a collective has: so the ranks meet every few seconds.
            while not ranks.broadcast(link is not None and link.ready(_IDLE_TICK)):
                note_step()
            note_step()
            fields, tensors = link.receive() if link else (None, {})
            if not (fields := ranks.broadcast(fields)):
                return
            self.seconds, self._began = {}, time.monotonic()
            instruction = parse_instruction(fields)
            check_peers(self.spec.require, self.spec.site, instruction.run.sites)
            check_consistent(instruction, self.spec.site, self.settings, self._first_said)
            self._follow_fold(instruction.run)
            if not self._model:
                check_own_code(self.settings)
            yield instruction, tensors

    def answer(self, instruction: messages.Instruction, tensors: Weights) -> None:
        """Answer any instruction but `Train`."""
        number = instruction.round
        match instruction:
            case messages.Hello():
                self.reply(startup.answer_hello(instruction, self.settings, self.ranks, self.learner, self._build_once))
            case messages.FilePiece():
                startup.store_file_piece(instruction, tensors, self.spec.site, self.settings, self.ranks)
                self.reply(Reply(round=number))
            case messages.FirstWeights():
                build, has_loaded = self._build_once, self._has_loaded
                self.reply(*startup.first_weights(instruction, self.settings, self.ranks, build, has_loaded))
            case messages.OfferModel():
                model = self._build_once(instruction.run, instruction.data_schema)
                holds = model.holds(instruction.sha256, is_as_built=not self._has_loaded)
                self.reply(messages.OfferReply(round=number, holds=holds))
            case messages.Evaluate():
                self.reply(self._evaluate(instruction, tensors))
            case messages.SumLikelihood():
                from sitefold.client.exact_fit import answer_likelihood, check_allowed

                schema = check_allowed(self.spec, instruction)
                self._build_once(instruction.run, schema)
                if self.ranks.first:  # alone, so that no estimate depends on the ranks
                    assert isinstance(self.learner, ExactLearner)
                    rows = self.learner.design_matrix(instruction.run, schema)
                    self.reply(*answer_likelihood(self.spec, instruction, rows))
            case messages.SavePersonalModel():
                self._save_personal_model(instruction, tensors)
                self.reply(Reply(round=number))
            case SecureSumPhase():
                if not self.settings.federation.secure_aggregation:
                    raise ProtocolError("The server asks for a step of a secure sum, and the job has none.")
                if self.ranks.first:
                    from sitefold.client.secure_sum import answer_phase

                    self.reply(*answer_phase(self.spec, self.settings.federation, instruction))
            case DescribeCohort() | CountLifeTables():
                from sitefold.client import cohort

                with self.load(instruction, tensors).as_saved():
                    self.reply(cohort.answer(self.spec, self.learner, instruction))
            case Describe() | CountIntoBins():
                from sitefold.client import statistics

                self.reply(statistics.answer(self, instruction))
            case _:
                raise NotImplementedError(f"A site has no answer to {instruction.kind}.")

    def _follow_fold(self, run: RunInfo) -> None:
        """Begin afresh whenever another site is left out: with a new learner and model, and a folder of its own."""
        is_asked = bool(self.settings.federation.cross_validation)
        if not (spec := next_fold(self._whole_run, is_asked, run, self._left_out, self.learner, self.ranks)):
            return
        assert isinstance(self.learner, FoldLearner)
        is_large = self._model and sum(shape.numel() for shape in self._model.access.shapes().values()) > _LARGE_MODEL
        self.spec, self.settings, self._left_out, self._model = spec, spec.settings, run.left_out, None
        self.learner, self.state = self.learner.afresh(spec), SiteState(spec.folder, self.ranks)
        if is_large:  # an engine's hooks refer to it, and the next model needs its memory
            gc.collect()

    def _evaluate(self, instruction: messages.Evaluate, tensors: Weights) -> ScoreReply:
        model, details = self.load(instruction, tensors), instruction.details and self.spec.share.class_counts
        is_reported = instruction.details or not instruction.is_global
        if not instruction.is_scored:
            return ScoreReply(round=instruction.round, facts=self.facts(details))
        listing = instruction.data_schema if instruction.is_final else None
        scores = self.score_received(model, instruction.run, is_reported, listing)
        if isinstance(self.learner, PrivateLearner) and is_reported:
            with model.as_saved():  # the site's ledger says how often a score may leave
                scores.received = self.learner.noised_score(instruction.run, instruction.data_schema)
        if instruction.run.left_out:
            scores.subgroups = {}
        if not instruction.is_global:
            scores = ReceivedScores(received=scores.received.slim())
        return ScoreReply(round=instruction.round, scores=scores, facts=self.facts(details))

    def _save_personal_model(self, instruction: messages.SavePersonalModel, tensors: Weights) -> None:
        model, spec = self.load(instruction, tensors), self.spec
        if self.ranks.first:
            whole = model.state_dict(instruction.model.personal)
            save_site_model(spec.folder, whole, spec.site, spec.settings, spec.app, instruction)

    def _build_once(self, run: RunInfo, schema: AgreedSchema | None) -> SiteModel:
        if not self._model:
            self.settings = with_defaults(self.settings, schema.defaults if schema else {})
            self._model = SiteModel(self.learner.prepare(run, schema), self.ranks, self.state, self.settings)
        return self._model

    def load(self, instruction: messages.ModelInstruction, tensors: Weights, is_decoded: bool = False) -> SiteModel:
        """The site's model, with the weights that came with the instruction."""
        model, self._has_loaded = self._build_once(instruction.run, instruction.data_schema), True
        with self.timed("load"):
            model.load(tensors, instruction.model, is_decoded)
        return model

    def score_received(
        self, model: SiteModel, run: RunInfo, confusion: bool = False, listing: AgreedSchema | None = None
    ) -> ReceivedScores:
        """The loaded model's scores on the test and the validation data.

        Figures by case stay here. With `listing`, which names their classes, they are written to the site's folder.
        """
        with model.as_saved(), self.timed("evaluate"):
            validates = run.rules.best_on_validation and self.settings.validates()
            validation = self.learner.validate() if validates else Score()
            found = self.learner.evaluate(confusion)
        if listing and found.cases and self.ranks.first:
            write_cases(self.spec.folder, found.cases, listing.classes)
        may_count = self.spec.share.class_counts and found.score.samples >= self.spec.fewest_patients
        counts = found.confusion if may_count else None
        return ReceivedScores(received=found.score, validation=validation, confusion=counts, subgroups=found.subgroups)

    def facts(self, details: bool) -> SiteFacts:
        """The learner's facts, as far as the site shares them."""
        return shared_facts(self.learner.facts(details), self.spec)

    def reply(self, reply: Reply, tensors: Weights | None = None) -> None:
        """Send a reply, with no more of its scores than the site shares and the server can use."""
        total = max(time.monotonic() - self._began, sum(self.seconds.values()))  # a round may be trained ahead
        seconds = self.seconds | {"total": total}
        reply = reply.model_copy(update={"seconds": {name: round(value, 3) for name, value in seconds.items()}})
        withhold_scores(reply, self.spec)
        if self.link:
            self.link.send(reply, tensors or {})

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.monotonic() - started


class LocalRound:
    """A round of training at a site, from the received weights to the update sent. All of it is collective.

    Whoever trains does so between making it and calling `send`. A round of `TrainAlone` is not `federated`: it is
    plain FedAvg, is neither scored nor logged, and saves no steps.
    """

    def __init__(self, site: Site, instruction: Train, tensors: Weights) -> None:
        self._site, self.instruction, self.round_state = site, instruction, site.state.round_state(instruction)
        self.sent, self.federated = False, not isinstance(instruction, messages.TrainAlone)
        is_secure = site.settings.federation.secure_aggregation  # by the site's own settings, whatever the server asks
        if not self.federated and (is_secure or not site.spec.share.own_model):
            raise NotShared("The job compares sites' own models. Allow it with share.own_model = true.")
        federation = site.settings.federation if self.federated else FederationSettings()
        extras = site.ranks.share(under_prefix(EXTRA, tensors))
        self._scores = ReceivedScores()
        self._load_start(tensors)
        self._began = time.monotonic()
        self._prepare_to_train(federation, extras)
        self._masked = None
        if is_secure:
            from sitefold.client.secure_sum import MaskedRound

            self._masked = MaskedRound(site.spec, site.settings, instruction, self.model, site.state)

    def _load_start(self, tensors: Weights) -> None:
        """Load the weights to train from, which are the global model's, and score them."""
        self.model = self._site.load(self.instruction, tensors)
        if self.federated and self.instruction.is_scored:
            self._scores = self._site.score_received(self.model, self.instruction.run)

    def _prepare_to_train(self, federation: FederationSettings, extras: Weights) -> None:
        """Set up the algorithm's part at the site, add what compression left unsent, and reset the optimizer."""
        site, model = self._site, self.model
        settings = site.settings.model_copy(update={"federation": federation})
        # A job's bare `Strategy` need not be installed at the sites.
        is_needed = self.instruction.has_site_part or federation.secure_aggregation or not is_own(federation.strategy)
        site_part = load_algorithm(federation.strategy) if is_needed else ServerOnly
        self._algorithm = algorithm = site_part(model.layout.parameters, settings)
        if is_own(federation.strategy):
            algorithm.check()
        self._chain = Chain(UP, federation, model.layout.parameters)
        kept = site.ranks.share(self.round_state.kept(algorithm.keeps)) if algorithm.keeps else {}
        mu, control = algorithm.correction(extras, kept)
        _check_per_parameter(control, model.layout.parameters, "`control` that correction() returns")
        # First, since the proximal term is anchored at the global model, without compression's residual.
        model.access.correct_gradients(mu, control or None, model.layout.personal)
        model.access.load(site.ranks.stream(self._chain.resume(self.round_state.kept, model.received)))
        model.access.reset_optimizer()
        model.park_received(site.spec.folder)

    def is_called_off(self) -> bool:
        """Whether the remaining steps would be in vain. Only a round that began ahead of its instruction can be."""
        return False

    def check_sent(self) -> None:
        if not self.sent:
            raise InputError("A round ended with no update. Call session.send(samples=...) once in each round.")

    def send(self, result: TrainResult) -> None:
        """End the round: `finish` and `store_and_reply` at once."""
        self.finish(result)
        self.store_and_reply(result.engine_state)

    def finish(self, result: TrainResult) -> TrainReply:
        """Take the update, and score the model if asked. Nothing is stored or sent before `store_and_reply`."""
        site, self.sent = self._site, True
        site.seconds["train"] = time.monotonic() - self._began
        change = self.model.take_change()
        is_scored = site.settings.scores_local() or not self.instruction.run.rules.local_scores_on_request
        with site.timed("evaluate"):
            local = site.learner.evaluate(confusion=False).score if self.federated and is_scored else Score()
        learned = {key: change.shared[key] for key in self.model.layout.parameters if site.ranks.first}
        training = messages.TrainingStats(
            samples=result.samples,
            steps=result.steps if result.lrs is None else len(result.lrs),
            reach=result.reach or None,
            checks=result.checks,
            train_loss=result.loss,
            stuck=result.could_learn and not change.base and not any(delta.any() for delta in learned.values()),
            finished=result.finished,
            budget_is_spent=result.budget_is_spent,
        )
        self._change, self._lrs = change, result.lrs or ()
        self._reply = TrainReply(
            round=self.instruction.round,
            scores=self._scores,
            facts=site.facts(details=False),
            training=training,
            local=local,
            moved=change.trainable,
        )
        return self._reply

    def _encode(self, delta: Weights) -> tuple[Weights, Weights]:
        """On rank 0: the update as it travels, and what to keep for the next round."""
        return self._chain.encode(delta)

    def _tensors_to_send_and_keep(self, change: Change) -> tuple[Weights, Weights]:
        learned = {key: change.shared[key] for key in self.model.layout.parameters}
        extras, kept = self._algorithm.after_training(learned, self._lrs)
        if extras and not self._algorithm.extras:
            raise InputError("The algorithm sends tensors beside the update. Say what they are in its `extras`.")
        _check_per_parameter(extras, learned, "`extra` that after_training() returns")
        wire, keep = self._encode(change.shared)
        wire = wire | with_prefix(EXTRA, extras) | with_prefix(MOVED, change.base)
        return wire, keep | with_prefix(self._algorithm.keeps, kept)

    def store_and_reply(self, engine_state: Weights | None) -> None:
        """Store what the next round needs, and only then reply: the ranks may be ended as soon as the reply is out."""
        reply, personal = self._reply, self._change.personal
        wire, keep = self._tensors_to_send_and_keep(self._change) if self._site.ranks.first else ({}, {})
        del self._change, self._algorithm  # they hold tensors of the model's size, and this object outlives its round
        self.round_state.keep(keep, engine_state)
        if self.model.layout.personal:
            self._site.state.keep_personal(personal, self.instruction)
        if self._masked:
            reply.announcement, wire = self._masked.hold(reply, wire, self._site.ranks.first), {}
        self._site.reply(reply, wire)


def _check_per_parameter(tensors: Weights, parameters: Collection[str], what: str) -> None:
    if tensors and (lacking := [key for key in parameters if key not in tensors]):
        raise InputError(f"The {what} has no {lacking[0]}. Give a tensor for each parameter, or none at all.")
