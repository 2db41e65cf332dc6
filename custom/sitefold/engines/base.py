"""What the trainer asks of an engine. Every method is collective: all ranks call it, in the same order."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Size, Tensor, nn

from sitefold.tensors import Weights

Forward = Callable[..., Any]
"""Calls the model as the engine needs it called: wrapped, under autocast, with inputs in the right type."""

Loss = Callable[[Forward], Tensor]
"""One part of a batch. It returns this rank's summed loss divided by the weight of the site's whole batch."""


class WeightAccess(Protocol):
    """Full weights in and out of a model, however it is wrapped or sharded."""

    model: nn.Module  # without its wrappers

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Set the given keys, fp32 masters included, and leave the others. Every rank passes the same tensors.

        Each is read once, in order, so they may come from `Ranks.stream`.
        """

    def read(self, keys: Sequence[str]) -> Weights:
        """Copies of the fp32 masters, the same on every rank. Every rank first takes rank 0's buffers."""

    def read_each(self, keys: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """As `read`, a tensor at a time. Every rank must take them all."""

    def checksums(self, keys: Sequence[str], own_shards: bool = False) -> dict[str, int]:
        """Of the values that this rank's model holds, tensors or not. `own_shards` spares gathering them."""

    def shapes(self) -> dict[str, Size]:
        """Of each tensor as `read` gives it."""

    def correct_gradients(self, pull: float, offset: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        """Call after `load`. Until the next call, add `pull * (w - w now) + offset` to each clipped gradient.

        The `exempt` parameters get neither, and need no offset.
        """

    def reset_optimizer(self) -> None:
        """Make the next step equal a new optimizer's first."""


class Engine(WeightAccess, Protocol):
    precision: str  # what really runs

    def step(self, parts: Sequence[Loss], lr: float) -> None:
        """One optimizer step on the gradient of the sum of all parts on all ranks: `train.accumulation` a rank.

        A parameter that no part used has gradient zero, so momentum and weight decay still move it.
        """

    def evaluating(self) -> AbstractContextManager[Forward]:
        """A forward for use under `no_grad`. Every rank must call it equally often."""

    def state(self) -> Weights:
        """This rank's optimizer state, loss scale and buffers. With the weights, it is all that a step depends on.

        State that all ranks share is in rank 0's alone, so another rank's may be empty.
        """

    def load_state(self, state: Mapping[str, Tensor], buffers: bool) -> None:
        """Call after `load`, with this rank's `state()` from an engine of the same settings and rank count."""

    def optimizer_elements(self) -> dict[str, int]:
        """How many fp32 `master`, `momentum` and `variance` elements this rank holds."""
