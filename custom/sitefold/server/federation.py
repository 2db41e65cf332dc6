"""The server's side of a run, as a series of exchanges. It knows nothing of how they travel."""

import random
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from sitefold.data.catalog import Survey, agree, known_survey
from sitefold.errors import BadUpdate, RunError
from sitefold.messages import EXTRA, Instruction, Labels, Reply
from sitefold.metrics.score import Score, finite
from sitefold.models.building import build_model
from sitefold.runs.checkpoints import Checkpoint
from sitefold.runs.progress import Best
from sitefold.runs.tensor_files import load_tensors, save_tensors, with_prefix
from sitefold.seeds import derive_seed
from sitefold.server import scoring
from sitefold.server.exchange import Answer, Exchange, select
from sitefold.server.run import Run
from sitefold.strategies.compression import decode
from sitefold.strategies.factory import create_strategy
from sitefold.strategies.validate import check_size, check_tensors
from sitefold.tensors import Layout, Update, Weights, to_weight
from sitefold.usercode import add_code_folder


class Federation:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.settings = run.job.settings
        self.weights: Weights = {}
        self.frozen: Weights = {}
        self._have_frozen: set[str] = set()
        self._site_samples: dict[str, int] = {}
        self._told: set[str] = set()

    @property
    def sites(self) -> list[str]:
        return list(self.run.progress.sites)

    def exchanges(self, connected: Sequence[str]) -> Iterator[Exchange]:
        """Each must be carried out before the next is asked for."""
        add_code_folder(self.run.job.code)
        checkpoint = self.run.open(connected)
        hello = self.exchange({site: self.task(site, "hello", labels=self._known_labels()) for site in self.sites})
        yield hello
        hello.require_quorum("The run")
        yield from self._begin(hello, checkpoint)
        del checkpoint
        while self.run.progress.round < self.settings.federation.rounds and not self.run.progress.stopped_by:
            yield from self._train_round()
        yield from self._score_final()

    def task(self, site: str, kind: Any, **fields: Any) -> Instruction:
        defaults = {"labels": self.run.progress.labels, "timeout": self.settings.federation.round_timeout}
        place = {"site_index": self.sites.index(site), "site_count": len(self.sites)}
        return Instruction.model_validate({"kind": kind, "run": self.run.id, **place, **defaults, **fields})

    def exchange(
        self, tasks: dict[str, Instruction], tensors: Mapping[str, Weights] | None = None, voters: Sequence[str] = ()
    ) -> Exchange:
        """Frozen tensors are added for the sites that lack them."""
        sent: dict[str, Mapping[str, Tensor]] = {site: {} for site in tasks}
        for site, own in (tensors or {}).items():
            sent[site] = own if site in self._have_frozen else own | self.frozen
        counted, federation = set(voters or tasks), self.settings.federation
        needed = min(federation.min_sites or federation.sites_per_round or len(counted), len(counted))
        return Exchange(self.run.journal, tasks, sent, counted, needed)

    def _known_labels(self) -> Labels | None:
        survey = None if self.settings.train.script else known_survey(self.settings.data)
        return self.run.progress.labels or (Labels(**asdict(survey)) if survey else None)

    def _begin(self, hello: Exchange, checkpoint: Checkpoint | None) -> Iterator[Exchange]:
        progress = self.run.progress
        surveys = [Survey(**a.reply.labels.model_dump()) for _, a in hello.in_order() if a.reply.labels]
        progress.labels = self._known_labels() or (Labels(**asdict(agree(surveys))) if surveys else None)
        if checkpoint:
            self.layout, self.weights = Layout(**progress.layout), checkpoint.weights
            start = load_tensors(self.run.checkpoints.start)[0] if self.layout.frozen else {}
        else:
            self.layout, start = (
                (yield from self._ask_for_model(hello)) if self.settings.train.script else self._build()
            )
            self.weights = {key: start[key] for key in self.layout.shared}
            progress.layout, progress.origin = asdict(self.layout), uuid.uuid4().hex
        self.frozen = {key: start[key] for key in self.layout.frozen}
        self._site_samples |= {site: r.train_samples for site, r in progress.sites.items() if r.train_samples}
        self.strategy = create_strategy(self.settings.federation, self.layout.parameters, self._site_samples)
        if self.settings.federation.strategy == "median" and hello.needed < 3:
            self.run.tell("A median of fewer than 3 updates cannot outvote a bad site.")
        if not checkpoint:
            save_tensors(self.run.checkpoints.start, start)
            self.run.save(Checkpoint(progress, self.weights, self.strategy.state_dict()))
        elif progress.round:
            self.strategy.load_state_dict(checkpoint.strategy)
            if progress.stopped_by == "patience" and not self._out_of_patience(progress.round - 1):
                progress.stopped_by = None

    def _build(self) -> tuple[Layout, Weights]:
        assert self.run.progress.labels
        model = build_model(self.settings.model, self.run.progress.labels.outputs, self.settings.seed, initial=True)
        layout, state = Layout.of(model), model.state_dict()
        return layout, {key: to_weight(state[key]) for key in layout.shared + layout.frozen}

    def _ask_for_model(self, hello: Exchange) -> Any:
        """A user's script builds its own model, so the first site that can gives the first weights."""
        for site, _ in hello.in_order():
            exchange = self.exchange({site: self.task(site, "weights")})
            yield exchange
            if (answer := exchange.answers.get(site)) and answer.reply.layout:
                return Layout(**answer.reply.layout), {key: to_weight(t) for key, t in answer.tensors.items()}
        raise RunError("No site could send the model's first weights.")

    def _trainers(self, number: int) -> list[str]:
        able = [site for site, record in self.run.progress.sites.items() if not record.finished]
        count = min(self.settings.federation.sites_per_round or len(able), len(able))
        return random.Random(derive_seed(self.settings.seed, "sites", number)).sample(able, count)

    def _train_round(self) -> Iterator[Exchange]:
        progress = self.run.progress
        number = progress.round + 1
        trainers = self._trainers(number)
        tasks = {
            site: self.task(
                site,
                "train" if site in trainers else "evaluate",
                round=number,
                origin=progress.origin,
                last_joined=record.last_joined,
                keep_from=record.joined_before,
            )
            for site, record in progress.sites.items()
        }
        extras = with_prefix(EXTRA, self.strategy.broadcast())
        exchange = self.exchange(
            tasks, {s: self.weights | extras if s in trainers else self.weights for s in tasks}, trainers
        )
        exchange.check = lambda site, answer: self._check(site, answer) if site in trainers else None
        if min_sites := self.settings.federation.min_sites:  # a site that has taken all its steps has done its part
            exchange.needed = min(exchange.needed, max(0, min_sites - sum(r.finished for r in progress.sites.values())))
        self.run.journal.emit("round", round=number, trainers=trainers)
        yield exchange
        exchange.require_quorum(f"Round {number}")
        if not exchange.voters & exchange.answers.keys():
            progress.stopped_by = "max_steps"
            return
        self._take_scores(exchange)
        self._aggregate(exchange)

    def _update(self, site: str, answer: Answer) -> Update:
        wire, extra = select(answer.tensors, extras=False), select(answer.tensors, extras=True)
        delta = decode(wire, self.weights, self.layout.parameters, self.settings.federation)
        return Update(site, answer.reply.samples, delta, extra)

    def _check(self, site: str, answer: Answer) -> None:
        scaffold = self.settings.federation.strategy == "scaffold"
        controlled = {key: self.weights[key] for key in self.layout.parameters if scaffold}
        check_size(answer.size, [*self.weights.values(), *controlled.values()])
        update = self._update(site, answer)
        check_tensors(update.delta, self.weights)
        check_tensors(update.extra, controlled)

    def _aggregate(self, exchange: Exchange) -> None:
        started = time.monotonic()
        # A copy: if this round cannot be saved, the result must still describe the last one that was.
        progress = self.run.progress.model_copy(deep=True)
        progress.round, progress.origin = exchange.round, uuid.uuid4().hex
        rows: dict[str, Any] = {}
        for site, answer in exchange.in_order():
            reply, record, joined = answer.reply, progress.sites[site], site in exchange.voters
            sent, received = answer.size * joined, exchange.downloads.get(site, 0)
            record.bytes_sent += sent
            record.bytes_received += received
            rows[site] = {"joined": joined, "seconds": reply.seconds, "bytes_sent": sent, "bytes_received": received}
            if joined:
                self._site_samples[site] = record.train_samples = reply.samples
                self.strategy.add(self._update(site, answer))
                record.rounds_joined += 1
                record.joined_before, record.last_joined = record.last_joined, progress.round
                record.finished = reply.finished
                rows[site] |= {
                    "local": reply.local.figures(),
                    "train_loss": finite(reply.train_loss),
                    "steps": reply.steps,
                }
        weights = self.strategy.finish(self.weights)
        exchange.release()
        self._check_aggregate(weights)
        self.weights = weights
        now = time.monotonic()
        timing = {"seconds": round(now - exchange.started, 3), "aggregate_seconds": round(now - started, 3)}
        progress.unscored = {
            "round": progress.round,
            **timing,
            "global": None,
            "sites": rows,
            "missed": exchange.faults,
        }
        if all(record.finished for record in progress.sites.values()):
            progress.stopped_by = "max_steps"
        elif self._out_of_patience(progress.round - 1):
            progress.stopped_by = "patience"
        self.run.save(Checkpoint(progress, self.weights, self.strategy.state_dict()))
        if progress.stopped_by and progress.round < self.settings.federation.rounds:
            self.run.tell(f"Stopping after round {progress.round}: {progress.stopped_by} is reached.")

    def _check_aggregate(self, weights: Weights) -> None:
        """A user's strategy may be wrong, and finite updates may still overflow."""
        problem = f"The strategy {self.settings.federation.strategy} gave weights that cannot be kept"
        if weights.keys() != self.weights.keys():
            raise RunError(f"{problem}: the keys {sorted(weights.keys() ^ self.weights.keys())} are missing or new.")
        for key, old in self.weights.items():
            if (weights[key].shape, weights[key].dtype) != (old.shape, old.dtype):
                raise RunError(f"{problem}: {key} changed its shape or type.")
        try:
            check_tensors(
                {key: weights[key] for key in self.layout.parameters},
                {key: self.weights[key] for key in self.layout.parameters},
            )
        except BadUpdate as error:
            raise RunError(f"{problem}: {error}.") from None

    def _out_of_patience(self, scored: int) -> bool:
        patience, best = self.settings.federation.patience, self.run.progress.best
        return bool(patience and best and scored - best.round >= patience)

    def _take_scores(self, exchange: Exchange) -> dict[str, Score]:
        """The sites scored the weights that they received: those of the round before this task."""
        progress = self.run.progress
        self._have_frozen = set(exchange.answers)
        for site, answer in exchange.in_order():
            self._note_site(site, answer.reply)
        scores = {site: answer.reply.received for site, answer in exchange.in_order()}
        self.run.journal.emit("score", round=progress.round, score=scoring.overall(scores))
        if record := progress.unscored:
            record["global"] = Score.total(scores.values()).figures()
            for site, score in scores.items():
                record["sites"].setdefault(site, {"joined": False})["global"] = score.figures()
            self.run.journal.add_round(record)
            progress.unscored = None
            if scoring.beats(scores, progress.best.scores if progress.best else None):
                self._save_model(self.run.folder.best, scores)
                progress.best = Best(round=progress.round, scores=scores)
        return scores

    def _note_site(self, site: str, reply: Reply) -> None:
        record = self.run.progress.sites[site]
        record.test_samples, record.skipped_files = reply.test_samples, reply.skipped_files
        record.class_counts = reply.class_counts or record.class_counts
        if setup := reply.setup:
            setup.optimizer_elements = setup.optimizer_elements or record.setup.optimizer_elements
            record.setup = setup
            if setup.precision != setup.precision_asked:
                self._tell_once(f"This device cannot do {setup.precision_asked}: training in {setup.precision}.")
        if reply.skipped_files:
            self._tell_once(f"{site} skipped {reply.skipped_files} unreadable file(s); its log names them.")

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.run.tell(text)

    def _save_model(self, path: Any, scores: Mapping[str, Score]) -> None:
        progress = self.run.progress
        whole = self.weights | self.frozen
        whole |= {alias: whole[key] for alias, key in self.layout.aliases.items()}
        labels = progress.labels.model_dump() if progress.labels else {}
        save_tensors(path, whole, {"round": progress.round, "score": scoring.overall(scores), **labels})

    def _score_final(self) -> Iterator[Exchange]:
        progress = self.run.progress
        tasks = {site: self.task(site, "evaluate", round=progress.round, details=True) for site in self.sites}
        exchange = self.exchange(tasks, dict.fromkeys(tasks, self.weights))
        self.run.journal.emit("phase", text="scoring the final model")
        yield exchange
        exchange.require_quorum("Scoring the final model")
        scores = self._take_scores(exchange)
        self._save_model(self.run.folder.model, scores)
        self.run.final_scores = scores
        if progress.labels:
            replies = {site: answer.reply for site, answer in exchange.in_order()}
            self.run.findings["confusion"] = scoring.confusion(replies, progress.labels.outputs)
