"""The round loop of a site, on every rank: receive, load, score, let the caller train, score, send one update."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from sitefold.engines.base import WeightAccess
from sitefold.errors import InputError
from sitefold.evaluate import Evaluation
from sitefold.messages import EXTRA, Instruction, Reply, Setup
from sitefold.ranks import Ranks
from sitefold.runs.tensor_files import under_prefix, with_prefix
from sitefold.site.links import Assignment, Link
from sitefold.site.spec import SiteSpec
from sitefold.site.state import SiteState
from sitefold.strategies.compression import encode
from sitefold.tensors import Layout, Weights, difference

log = logging.getLogger(__name__)
_IDLE_TICK = 5.0


class SiteSession(ABC):
    """A subclass supplies the model and the data. Only rank 0 has a link."""

    access: WeightAccess
    layout: Layout
    shapes: dict[str, torch.Size]

    def __init__(self, spec: SiteSpec, ranks: Ranks, link: Link | None) -> None:
        self.spec, self.settings, self.ranks, self.link = spec, spec.settings, ranks, link
        self.state = SiteState(spec.folder)
        self.received: Weights = {}
        self.extras: Weights = {}  # what the strategy sent along
        self._has_frozen = False
        self._unsent: Reply | None = None
        self._seconds: dict[str, float] = {}
        self._began = time.monotonic()

    @abstractmethod
    def greet(self, task: Instruction) -> Reply:
        """Get ready, so that bad data shows before training starts and start-up is not part of a round."""

    @abstractmethod
    def prepare(self, task: Instruction) -> None:
        """Set `access`, `layout` and `shapes`, if they are not yet set."""

    @abstractmethod
    def evaluate(self, confusion: bool) -> Evaluation: ...

    @abstractmethod
    def describe(self, task: Instruction) -> Reply:
        """A reply that says what this site holds and runs."""

    def training_tasks(self) -> Iterator[Instruction]:
        """Yield each round to train, with the global weights loaded. Other tasks are answered here."""
        while assignment := self._receive():
            task, self._seconds, self._began = assignment.task, {}, time.monotonic()
            if task.kind == "hello":
                self._reply(self.greet(task), {})
                continue
            self.prepare(task)
            if task.kind == "weights":
                weights = self.access.read(self.layout.shared + self.layout.frozen)
                self._reply(Reply(round=task.round, layout=vars(self.layout)), weights)
                continue
            with self.timed("load"):
                self._load(assignment.tensors)
            del assignment
            reply = self.describe(task)
            if not task.alone:
                with self.timed("evaluate"):
                    evaluation = self.evaluate(task.details and self.spec.share.class_counts)
                reply.received, reply.confusion = evaluation.score, evaluation.confusion
            if task.kind == "evaluate":
                self._reply(reply, {})
                continue
            self.task, self._unsent, self._training_began = task, reply, time.monotonic()
            yield task
            if self._unsent:
                raise InputError("A round ended with no update. Call session.send(samples=...) once in each round.")

    def add_residual(self) -> None:
        """Collective. Train on from what compression left unsent: a site that is set back would learn it twice."""
        task = self.task
        if self.settings.federation.compression == "none" or task.alone or not task.last_joined:
            return
        residual = under_prefix("residual/", self.state.carried(task)) if self.ranks.first else {}
        if _squares(residual.values()) > _squares(self.received[key] for key in residual):
            # Every later round would start from that wreck, since a refused update does not replace it.
            log.warning("Training diverged in round %d, so what compression left unsent is dropped.", task.last_joined)
            residual = {}
        self.access.load(self.share_tensors({key: left + self.received[key] for key, left in residual.items()}))

    def send_update(self, samples: int, **fields: Any) -> Reply:
        """Score the trained model and send its change."""
        if not self._unsent:
            raise InputError("session.send() belongs inside `for ... in session.rounds()`, once in each round.")
        reply, self._unsent = self._unsent.model_copy(update={"samples": samples, **fields}), None
        self._seconds["train"] = time.monotonic() - self._training_began
        trained = self.access.read(self.layout.shared)
        if not self.task.alone:
            with self.timed("evaluate"):
                reply.local = self.evaluate(confusion=False).score
        wire: Weights = {}
        keep = self.state_to_keep()
        if self.ranks.first:
            delta = {key: difference(trained.pop(key), self.received.pop(key)) for key in self.layout.shared}
            wire = self.pack(delta, keep)
            if keep:
                self.state.carry(self.task, keep)
        self._reply(reply, wire)
        return reply

    def state_to_keep(self) -> Weights:
        """Collective. What rank 0 should store for the next round."""
        return {}

    def pack(self, delta: Weights, keep: Weights) -> Weights:
        """The tensors to send. Anything that the next round needs goes into `keep`."""
        if self.task.alone:
            return delta
        wire, residual = encode(delta, self.layout.parameters, self.settings.federation)
        keep |= with_prefix("residual/", residual)
        return wire

    def setup(self, **facts: Any) -> Setup:
        """What ran, less what the site's own file set and does not share."""
        hidden = set() if self.spec.share.setup else set(self.spec.private_keys)
        if hidden & {"engine", "ranks", "nodes"}:
            hidden |= {"optimizer_elements"} | ({"ranks"} if "nodes" in hidden else set())
        if hidden & {"precision", "device"}:
            hidden |= {"precision", "precision_asked"}
        return Setup(**{name: fact for name, fact in facts.items() if name not in hidden})

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.monotonic() - started

    def _receive(self) -> Assignment | None:
        # The wait for the server has no bound, and a collective has: so the ranks meet every few seconds.
        while not self.ranks.broadcast(self.link is not None and self.link.ready(_IDLE_TICK)):
            pass
        assignment = self.link.receive() if self.link else None
        task = self.ranks.broadcast(assignment and assignment.task)
        if not isinstance(task, Instruction):
            return None
        return Assignment(task, self.share_tensors(assignment.tensors if assignment else {}))

    def share_tensors(self, tensors: Weights) -> Weights:
        """Rank 0's tensors, on every rank, a tensor at a time."""
        if self.ranks.count == 1:
            return tensors
        via = torch.device("cpu") if "cpu:" in dist.get_backend_config() else self.ranks.device
        shared = {}
        for key, (shape, dtype) in self.ranks.broadcast({k: (t.shape, t.dtype) for k, t in tensors.items()}).items():
            shared[key] = tensors[key].contiguous() if self.ranks.first else torch.empty(shape, dtype=dtype)
            raw = shared[key].reshape(-1).view(torch.uint8)
            dist.broadcast(staged := raw.to(via), src=0)
            raw.copy_(staged)
        return shared

    def _load(self, tensors: Weights) -> None:
        self.extras = under_prefix(EXTRA, tensors)
        weights = {key: tensor for key, tensor in tensors.items() if not key.startswith(EXTRA)}
        frozen = {key: weights[key] for key in self.layout.frozen if key in weights}
        if frozen and self.ranks.first:
            self.state.keep_frozen(frozen)
        if self.layout.frozen and not frozen and not self._has_frozen:
            weights |= self.share_tensors(self.state.frozen() if self.ranks.first else {})
        self._has_frozen = True
        for key in dict.fromkeys([*self.layout.shared, *weights]):
            if key not in weights or weights[key].shape != self.shapes.get(key):
                raise InputError(f"This site's model differs from the federation's at {key}. All must build the same.")
        self.access.load(weights)
        self.received = {key: weights[key] for key in self.layout.shared} if self.ranks.first else {}

    def _reply(self, reply: Reply, tensors: Weights) -> None:
        seconds = self._seconds | {"total": time.monotonic() - self._began}
        reply.seconds = {name: round(value, 3) for name, value in seconds.items()}
        if self.link:
            self.link.send(reply, tensors)


def _squares(tensors: Iterable[torch.Tensor]) -> float:
    return sum(float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) ** 2 for tensor in tensors)
