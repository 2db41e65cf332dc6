"""An algorithm is a pair of halves, a `Strategy` at the server and a `ClientAlgorithm`: plain tensor maths."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor

from sitefold.config.algorithms import ALGORITHMS
from sitefold.config.schema import FederationSettings, Settings
from sitefold.errors import InputError
from sitefold.tensors import Update, Weights
from sitefold.usercode import load_object

# By `federation.weighting`: from a site's training samples to its weight in the mean.
WEIGHTINGS: dict[str, Callable[[int], float]] = {
    "samples": lambda count: count,
    "sqrt": math.sqrt,
    "equal": lambda _: 1,
}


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
    """For one round. As it stands, it changes nothing."""

    keeps: str | None = None  # the prefix of what it stores between rounds

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def correction(self, sent: Weights, kept: Weights) -> tuple[float, Weights]:
        """`pull` and `offset`: each gradient gains `pull * (w - received) + offset`. `sent` is the broadcast."""
        return 0.0, {}

    def finish(self, delta: Weights, lrs: Sequence[float]) -> tuple[Weights, Weights]:
        """What to send as the update's `extra`, and what to keep, from the parameters' change and each step's rate."""
        return {}, {}


@dataclass(frozen=True)
class Algorithm:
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
    """A user's strategy has none, and need not be installed at the sites."""
    return load_algorithm(name).site if name in ALGORITHMS else ClientAlgorithm
