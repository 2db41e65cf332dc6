"""The base classes of algorithms and of update steps, and the checks that an update passes before either sees it."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from sitefold.config.schema import ALGORITHMS, FederationSettings, Settings
from sitefold.data.names import some_of
from sitefold.errors import BadUpdate, InputError, NotFinite
from sitefold.tensors import Update, Weights, delta_type
from sitefold.usercode import load_object

# By `federation.weighting`: from a site's training samples to its weight in the mean.
WEIGHTINGS: dict[str, Callable[[int], float]] = {
    "samples": lambda count: count,
    "sqrt": math.sqrt,
    "equal": lambda _: 1,
}
_CHUNK = 2**20


class Strategy(ABC):
    """Turns a round's updates into the next weights. Name a subclass as `strategy = "my_file:MyStrategy"`."""

    def __init__(self, parameters: Sequence[str]) -> None:
        """`parameters` are the trainable keys. The other keys of the weights are buffers."""
        self.parameters = list(parameters)

    @abstractmethod
    def add(self, update: Update) -> None:
        """Take one validated update. Sites come in a fixed order, and an update is readable until `finish` returns."""

    @abstractmethod
    def finish(self, weights: Weights) -> Weights:
        """Return the next weights, leave `weights` as they are, and get ready for the next round."""

    def broadcast(self) -> Weights:
        """Tensors that go to the sites with the weights."""
        return {}

    def state_dict(self) -> Weights:
        """All that outlives a round. It is saved with each checkpoint, so that a resumed run is exact."""
        return {}

    def load_state_dict(self, state: Weights) -> None:
        if state:
            raise NotImplementedError(f"{type(self).__name__} defines state_dict(), so it needs load_state_dict() too")


class ClientAlgorithm:
    """A site's side of an algorithm, made anew for each round. As it stands, it changes nothing."""

    keeps: str | None = None  # the prefix of what it stores between rounds

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def correction(self, sent: Weights, kept: Weights) -> tuple[float, Weights]:
        """The proximal term's `mu` and the control variate: each gradient gains `mu * (w - received) + control`.

        `sent` is the strategy's broadcast.
        """
        return 0.0, {}

    def finish(self, delta: Weights, lrs: Sequence[float]) -> tuple[Weights, Weights]:
        """What to send as the update's `extra`, and what to keep, from the parameters' change and each step's rate."""
        return {}, {}


@dataclass(frozen=True)
class Algorithm:
    """A federated algorithm: its strategy at the server, its part at the sites, and what they need."""

    server: Callable[[Sequence[str], FederationSettings], Strategy]
    site: type[ClientAlgorithm] = ClientAlgorithm
    sends_extras: bool = False  # one for each parameter
    averages: bool = True  # so that one enormous update would decide the result
    fewest_sites: int = 1  # for it to work as meant


def advance(weight: Tensor, step: Tensor) -> Tensor:
    """`weight + step` in the type of `weight`: rounded, and held in range, for integers and booleans."""
    if weight.is_floating_point():
        return weight.masked_fill(weight.isinf() & (step != 0), 0).add_(step)
    moved = weight.long() + step.round().long()
    if weight.dtype == torch.bool:
        return moved > 0
    limits = torch.iinfo(weight.dtype)
    return (moved.clamp(limits.min, limits.max) if limits.bits < 64 else moved).to(weight.dtype)


def step_type(weight: Tensor) -> torch.dtype:
    """The type to combine deltas in. fp32 would miscount integers above 2**24."""
    return weight.dtype if weight.is_floating_point() else torch.float64


def load_algorithm(name: str) -> Algorithm:
    """The algorithm that `federation.strategy` names: a built-in one, or a user's `Strategy`."""
    if name in ALGORITHMS:
        return import_module(f"sitefold.algorithms.{name}").ALGORITHM
    found = load_object(name, "federation.strategy")
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise InputError(f'federation.strategy = "{name}" must be a subclass of sitefold.Strategy.')
    if inspect.isabstract(found):
        missing = " and ".join(f"{method}()" for method in sorted(found.__abstractmethods__))
        raise InputError(f'federation.strategy = "{name}": the class must define {missing}.')
    return Algorithm(lambda parameters, _: found(parameters), averages=False)


def load_client_algorithm(name: str) -> type[ClientAlgorithm]:
    """A site's side of that algorithm. A user's strategy has none, and need not be installed at the sites."""
    return load_algorithm(name).site if name in ALGORITHMS else ClientAlgorithm


@dataclass(frozen=True)
class CheckedUpdate(Update):
    """An update that has passed `check_tensors`, with its norms."""

    norms: Mapping[str, float] = field(default_factory=dict)  # of each float tensor, noted as it was checked

    def norm(self, keys: Iterable[str]) -> float:
        return math.hypot(*(self.norms.get(key, 0.0) for key in keys))


class Increment(NamedTuple):
    """The next global model as a change from the last one."""

    wire: Weights  # what travels
    weights: Weights  # the model that it leads to
    unsent: Weights  # by how much that falls short of the model that was wanted


class UpdateStep:
    """A step that changes what travels. Each method leaves things as they are, until a step overrides it."""

    keeps: str | None = None  # the prefix of what the sender stores between rounds
    is_incremental = False  # on the way down, it sends the change from the model that a site holds

    def __init__(self, federation: FederationSettings, parameters: Sequence[str]) -> None:
        self.federation, self.parameters = federation, parameters

    def resume(self, kept: Weights, received: Weights) -> Weights:
        """At a site, before it trains: the tensors that should start from other values than those `received`."""
        return {}

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        """At the sender: what to send, and what to keep."""
        return tensors, {}

    def encode_change(self, held: Weights, wanted: Weights) -> Increment:
        """At the server, if it `is_incremental`: what takes a site from the model that it holds towards the next."""
        raise NotImplementedError

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        """At the receiver: the inverse. It trusts no size but those of `like`, and raises BadUpdate.

        If the step `is_incremental`, `like` is the model that the site holds.
        """
        return wire

    def review(self, updates: list[CheckedUpdate], weights: Weights) -> list[CheckedUpdate]:
        """At the server, once the round's updates are all in."""
        return updates


def check_tensors(tensors: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, float]:
    """Raise `BadUpdate` unless `tensors` is a finite delta for the weights `like`. Reads each once, for its norm."""
    check_keys(tensors.keys(), like.keys())
    norms = {}
    for key, weight in like.items():
        tensor = tensors[key]
        check_form(key, tensor, weight.shape, delta_type(weight))
        if tensor.is_floating_point():
            norms[key] = norm(tensor)
            if not math.isfinite(norms[key]):
                raise NotFinite(f"{key} holds {'NaN' if tensor.isnan().any() else 'infinity'}")
    return norms


def norm(tensor: Tensor) -> float:
    """The L2 norm. In fp64, a piece at a time: the square of an fp32 value overflows from 2e19."""
    chunks = tensor.reshape(-1).split(_CHUNK)
    return math.hypot(*(float(torch.linalg.vector_norm(chunk, dtype=torch.float64)) for chunk in chunks))


def check_size(size: int, like: Iterable[Tensor]) -> None:
    """Refuse a message of `size` bytes before any of it is read back, if a whole delta for `like` is smaller."""
    whole = sum(weight.numel() * delta_type(weight).itemsize + 1024 for weight in like)
    if size > 1.01 * whole + 2**20:  # with room for framing and scores
        raise BadUpdate(f"its {size:,} bytes are more than an update of this model can take")


def check_keys(found: Collection[str], expected: Collection[str]) -> None:
    """Raise `BadUpdate` unless a message has exactly the expected keys."""
    faults = [  # A site chose these names, so they are quoted and cut short before they reach the log.
        f"{kind} tensors: {some_of(sorted(repr(key)[:80] for key in keys), 3)}"
        for kind, keys in (("missing", set(expected) - set(found)), ("extra", set(found) - set(expected)))
        if keys
    ]
    if faults:
        raise BadUpdate("; ".join(faults))


def check_form(key: str, tensor: object, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Raise `BadUpdate` unless it is a tensor of this shape and type."""
    if not isinstance(tensor, Tensor):
        raise BadUpdate(f"{key} has the wrong type: {type(tensor).__name__}, not a tensor")
    if list(tensor.shape) != list(shape):
        raise BadUpdate(f"{key} has the wrong shape: {list(tensor.shape)}, not {list(shape)}")
    if tensor.dtype != dtype:
        raise BadUpdate(f"{key} has the wrong type: {tensor.dtype}, not {dtype}")
