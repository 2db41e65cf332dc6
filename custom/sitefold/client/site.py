"""A site on every rank: its loop, and what every kind of round has there. Only rank 0 has a link to the server."""

import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from sitefold.client.model import SiteModel
from sitefold.client.state import SiteState
from sitefold.config.defaults import with_defaults
from sitefold.config.job import Job
from sitefold.config.requirements import check_peers
from sitefold.data.disclosure import TooFewPatients
from sitefold.engines.base import WeightAccess
from sitefold.errors import InputError, ProtocolError
from sitefold.metrics.score import Score
from sitefold.protocol.messages import DataSummary, Instruction, Reply, Setup, StepLog
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.spec import SiteSpec
from sitefold.runtime.stalls import note_step
from sitefold.runtime.supervisor import SOCKET_NAME, receive_message, send_message
from sitefold.server.federation import Federation
from sitefold.server.rounds import LocalRound
from sitefold.server.run import Run
from sitefold.server.schedule import PHASES, all_exchanges
from sitefold.tensors import Weights
from sitefold.training.evaluation import Evaluation

Received = tuple[dict[str, Any] | None, Weights]  # an instruction's fields, or None when the run is over
_IDLE_TICK = 5.0


class Learner(Protocol):
    """Whoever has the model and the data: the built-in trainer, or a user's script. Every method is collective."""

    def greet(self, instruction: Instruction) -> DataSummary | None:
        """Get ready, so that bad data shows before training starts. Return its own labels if it was told none."""

    def prepare(self, instruction: Instruction) -> WeightAccess:
        """Called once, before anything but `greet`."""

    def facts(self, details: bool) -> dict[str, Any]:
        """What it holds and runs, as fields of a `ScoreReply`."""

    def evaluate(self, confusion: bool) -> Evaluation: ...

    def validate(self) -> Score:
        """The score on the validation data. Only called where `Settings.validates`."""


@dataclass(frozen=True)
class Work:
    """What a round's training was."""

    samples: int
    could_learn: bool  # it took steps at a rate above zero, as far as is known
    lrs: Sequence[float] | None = None  # of each step; a script does not tell
    finished: bool = False
    loss: float | None = None
    engine_state: Weights | None = None  # this rank's, for the next round
    budget_is_spent: bool = False


class AgentLink:
    """How the first rank gets its tasks in a federation: from the site's agent."""

    def __init__(self, spec: SiteSpec) -> None:
        assert spec.scratch
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(spec.scratch / SOCKET_NAME))

    def ready(self, seconds: float) -> bool:
        """Wait this long at most; True when `receive` would not wait."""
        return bool(select.select([self._socket], [], [], seconds)[0])

    def receive(self) -> Received:
        fields, arrays = receive_message(self._socket)
        return fields["task"], {key: torch.from_numpy(array) for key, array in arrays.items()}

    def send(self, reply: Reply, tensors: Weights) -> None:
        """It empties `tensors`."""
        arrays = {key: tensors.pop(key).numpy() for key in list(tensors)}
        send_message(self._socket, {"reply": reply.model_dump()}, arrays)

    def log(self, log: StepLog) -> None:
        send_message(self._socket, {"log": log.model_dump()}, {})


class LocalLink:
    """A federation of one, so that a local run is the same loop and writes the same folder."""

    def __init__(self, spec: SiteSpec, listener: Callable[[Event], None] | None = None) -> None:
        assert spec.run_folder
        self._site = spec.site
        request = RunRequest(id=spec.run_id, resume=spec.resume, sites=[spec.site])
        self.run = Run(Job(spec.job_name, spec.app, spec.settings), RunFolder(spec.run_folder), request, listener)
        self._exchanges = all_exchanges(Federation(self.run), [spec.site])

    def ready(self, seconds: float) -> bool:
        return True

    def receive(self) -> Received:
        exchange = next(self._exchanges, None)
        if exchange is None:
            self.run.close()
            return None, {}
        self._exchange = exchange
        return exchange.instructions[self._site].model_dump(), dict(exchange.tensors[self._site])

    def send(self, reply: Reply, tensors: Mapping[str, Tensor]) -> None:
        self._exchange.deliver(self._site, reply.model_dump(), tensors)

    def log(self, log: StepLog) -> None:
        self.run.journal.add_step(self._site, log)


Link = AgentLink | LocalLink


class Site:
    def __init__(self, spec: SiteSpec, ranks: Ranks, link: Link | None, learner: Learner) -> None:
        self.spec, self.settings, self.ranks, self.link, self.learner = spec, spec.settings, ranks, link, learner
        self.state = SiteState(spec.folder, ranks)
        self._terms: dict[str, object] = {}
        self._model: SiteModel | None = None
        self.has_loaded = False
        self.start_clock()

    def start_clock(self) -> None:
        self.seconds: dict[str, float] = {}
        self._began = time.monotonic()

    def check_terms(self, instruction: Instruction) -> None:
        """With privacy or a secure sum, instructions must go on saying what the site was set up with.

        Else a server could set one site up apart from its peers, and later have it sign what they were all told.
        """
        if not self.settings.privacy and not self.settings.federation.secure_aggregation:
            return
        sites, place, labels = instruction.sites, instruction.site_index, instruction.labels
        if len(sites) != instruction.site_count or place < 0 or sites[place : place + 1] != [self.spec.site]:
            raise ProtocolError("The place that the server gives this site does not fit its list of the sites.")
        told: dict[str, object] = {"sites": sites, "run": instruction.lineage}
        if labels or instruction.flare_task not in ("secure_sum", "base_files"):
            told["preprocessing"] = (labels or instruction).preprocessing
        if labels:
            told["classes and features"] = labels
        for name, value in told.items():
            if self._terms.setdefault(name, value) != value:
                raise ProtocolError(f"The server has changed the {name} since this site was set up.")

    def model(self, instruction: Instruction) -> SiteModel:
        if not self._model:
            self.settings = with_defaults(self.settings, instruction.labels.defaults if instruction.labels else {})
            self._model = SiteModel(self.learner.prepare(instruction), self.ranks, self.state, self.settings)
        return self._model

    def load(self, instruction: Instruction, tensors: Weights) -> SiteModel:
        model, self.has_loaded = self.model(instruction), True
        with self.timed("load"):
            model.load(tensors, instruction)
        return model

    def score_received(self, instruction: Instruction, confusion: bool = False) -> dict[str, Any]:
        """The loaded model's scores on the test and the validation data, as fields of a `ScoreReply`."""
        with self.model(instruction).as_saved(), self.timed("evaluate"):
            validation = self.learner.validate() if self.settings.validates(instruction.first_format) else Score()
            found = self.learner.evaluate(confusion)
        counts = found.confusion if found.score.samples >= self.spec.fewest_patients else None
        return {"received": found.score, "validation": validation, "confusion": counts}

    def facts(self, details: bool) -> dict[str, Any]:
        """The learner's, less what the site's own file set and does not share."""
        facts, hidden = self.learner.facts(details), set() if self.spec.share.setup else set(self.spec.private_keys)
        if hidden & {"engine", "ranks", "nodes"}:
            hidden |= {"optimizer_elements"} | ({"ranks"} if "nodes" in hidden else set())
        if hidden & {"precision", "device"}:
            hidden |= {"precision", "precision_asked"}
        return facts | {"setup": Setup(**{name: fact for name, fact in facts["setup"].items() if name not in hidden})}

    def reply(self, reply: Reply, tensors: Weights | None = None) -> None:
        """Send it, with no more of its scores than the site shares and the server can use."""
        seconds = self.seconds | {"total": time.monotonic() - self._began}
        reply.seconds = {name: round(value, 3) for name, value in seconds.items()}
        too_small = range(1, self.spec.fewest_patients)  # all that is known of a script's patients is its samples
        if getattr(reply, "samples", 0) in too_small:
            raise TooFewPatients("This site's update", self.spec.fewest_patients)
        if self.link:
            for name, score in (reply := reply.model_copy()):
                if isinstance(score, Score):
                    score = Score() if score.samples in too_small else score.slim() if name == "local" else score
                    setattr(reply, name, score if self.spec.share.class_counts else score.without_class_counts())
            self.link.send(reply, tensors or {})

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.monotonic() - started


def training_rounds(site: Site) -> Iterator[LocalRound]:
    """Yield each round to train, with the weights loaded. The caller trains, and calls its `send`."""
    link, ranks = site.link, site.ranks
    while True:
        # The wait for the server has no bound, and a collective has: so the ranks meet every few seconds.
        while not ranks.broadcast(link is not None and link.ready(_IDLE_TICK)):
            note_step()
        note_step()
        fields, tensors = link.receive() if link else (None, {})
        if not (fields := ranks.broadcast(fields)):
            return
        site.start_clock()
        instruction = PHASES[fields["kind"]].model_validate(fields)
        check_peers(site.spec.require, site.spec.site, instruction.sites)
        site.check_terms(instruction)
        if local := instruction.answer(site, tensors):
            yield local
            if not local.sent:
                raise InputError("A round ended with no update. Call session.send(samples=...) once in each round.")
