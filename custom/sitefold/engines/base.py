"""What all engines share: access to the weights, and saved state. All ranks call each method, in the same order."""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sitefold.engines.optimizers import ScriptOptimizers
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks
from sitefold.tensors import Weights, raw_bytes, to_weight

Forward = Callable[..., Any]
"""Calls the model as the engine needs it called: wrapped, under autocast, with inputs in the right type."""

Loss = Callable[[Forward], Tensor]
"""One part of a batch. It returns this rank's summed loss divided by the weight of the site's whole batch."""


class WeightAccess:
    """Full weights in and out of a model without its wrappers. A subclass that shards it replaces the private hooks."""

    def __init__(self, model: nn.Module, ranks: Ranks, optimizers: Sequence[Any] = ()) -> None:
        self.model = model
        self.ranks = ranks
        self.optimizers = ScriptOptimizers(model, optimizers)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Set the given keys, fp32 masters included, and leave the others. Every rank passes the same tensors.

        Each is read once, in order, so they may come from `Ranks.stream`.
        """
        own = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        made_up = {}  # by get_extra_state or a state_dict hook, so that only its counterpart can take them back
        for key, target in self._find(weights).items():
            value, shape = weights[key], self._weight_shape(target)
            if value.shape != shape:  # copy_ would broadcast it
                raise InputError(
                    f"The weights give {key} the shape {list(value.shape)}, and the model has {list(shape)}. "
                    "Build the same model at every site and on the server."
                )
            if id(target) not in own:
                made_up[key] = _like(target, value).to(target, copy=True)
            else:
                self._write(target, _like(target, value))
        for key, value in made_up.items():
            owner, _, name = key.rpartition(".")
            if name == "_extra_state":
                self.model.get_submodule(owner).set_extra_state(value)
            else:
                self.model.load_state_dict({key: value}, strict=False)

    def read(self, keys: Sequence[str]) -> Weights:
        """Copies of the fp32 masters, the same on every rank. Every rank first takes rank 0's buffers."""
        return dict(self.read_each(keys))

    @torch.no_grad()
    def read_each(self, keys: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """As `read`, a tensor at a time. Every rank must take them all."""
        self._take_first_ranks(self._buffers().values())
        for key, tensor in self._find(keys).items():
            yield key, to_weight(self._read(tensor))

    @torch.no_grad()
    def checksums(self, keys: Sequence[str], own_shards: bool = False) -> dict[str, int]:
        """Of the values that this rank's model holds, tensors or not. `own_shards` spares gathering them."""

        def content(value: Any) -> bytes | memoryview:
            if isinstance(value, Tensor):
                return raw_bytes(self._shard(value) if own_shards else self._read(value))
            return json.dumps(value, skipkeys=True, default=_plain).encode()

        return {key: zlib.crc32(content(value)) for key, value in self._find(keys).items()} if keys else {}

    def shapes(self) -> dict[str, torch.Size]:
        """Of each tensor as `read` gives it."""
        state = self.model.state_dict(keep_vars=True)
        return {key: self._weight_shape(tensor) for key, tensor in state.items() if isinstance(tensor, Tensor)}

    def reset_optimizer(self) -> None:
        """Make the next step equal a new optimizer's first."""
        self.optimizers.reset()

    def correct_gradients(self, mu: float, control: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        """Call after `load`. Until the next call, add `mu * (w - w now) + control` to each clipped gradient.

        The `exempt` parameters get neither, and need no control variate.
        """
        assert not control, "the settings' checks refuse such an algorithm for a script"
        self.optimizers.add_proximal_term(mu, exempt)

    def _weight_shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size([*self._shape(tensor), 2]) if tensor.is_complex() else self._shape(tensor)

    def _shape(self, tensor: Tensor) -> torch.Size:
        return tensor.shape

    def _shard(self, tensor: Tensor) -> Tensor:
        return tensor

    def _write(self, tensor: Tensor, value: Tensor) -> None:
        tensor.copy_(value)

    def _read(self, tensor: Tensor) -> Tensor:
        return tensor

    def _find(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.model.state_dict(keep_vars=True)  # not cached: a module may replace its buffers
        try:
            return {key: tensors[key] for key in keys}
        except KeyError as error:
            raise InputError(
                f"The model has no tensor {error}. Build the same model at every site and on the server."
            ) from None

    def _buffers(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict(keep_vars=True)
        return {key: buffer for key, buffer in self.model.named_buffers() if key in tensors}

    def _take_first_ranks(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""
        for tensor in filter(torch.numel, tensors) if self.ranks.count > 1 else ():
            dense = tensor.to(self.ranks.device).contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), src=0)  # as bytes: no backend takes every dtype
            if dense is not tensor:
                tensor.copy_(dense)


class Engine(WeightAccess, ABC):
    """Runs the built-in trainer's optimizer steps over a site's ranks."""

    precision: str  # what really runs
    _shards: list[Tensor]  # the fp32 tensors that this rank's optimizer steps
    _shards_optimizer = False  # else all ranks hold the same optimizer state

    @abstractmethod
    def step(self, parts: Sequence[Loss], lr: float) -> None:
        """One optimizer step on the gradient of the sum of all parts on all ranks: `train.accumulation` a rank.

        A parameter that no part used has gradient zero, so momentum and weight decay still move it.
        """

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[Forward]:
        """A forward for use under `no_grad`. Every rank must call it equally often."""

    def state(self) -> Weights:
        """This rank's optimizer state, loss scale and buffers. With the weights, it is all that a step depends on.

        State that all ranks share is in rank 0's alone, so another rank's may be empty.
        """
        state = {f"buffer.{key}": buffer for key, buffer in self._buffers().items()}
        if self._shards_optimizer or self.ranks.first:
            state |= self._moments()
        return {key: to_weight(tensor) for key, tensor in state.items()} | self._counters()

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor], buffers: bool) -> None:
        """Call after `load`, with this rank's `state()` from an engine of the same settings and rank count."""
        for key, tensor in self._moments().items() if self._shards_optimizer or self.ranks.first else ():
            tensor.copy_(_saved(state, key, tensor.shape))
        if not self._shards_optimizer:
            self._take_first_ranks(self._moments().values())
        self._set_counters({key: _saved(state, key, now.shape).tolist() for key, now in self._counters().items()})
        for key, buffer in self._buffers().items() if buffers else ():
            buffer.copy_(_like(buffer, _saved(state, f"buffer.{key}", self._weight_shape(buffer))))

    def optimizer_elements(self) -> dict[str, int]:
        """How many fp32 `master`, `momentum` and `variance` elements this rank holds."""
        counts = {"master": sum(map(torch.numel, self._shards))}
        for role in ("momentum", "variance"):
            counts[role] = sum(tensor.numel() for key, tensor in self._moments().items() if key.startswith(role))
        return counts

    @abstractmethod
    def _moments(self) -> dict[str, Tensor]:
        """The optimizer's own tensors, each named by its role first."""

    @abstractmethod
    def _counters(self) -> Weights:
        """The few numbers that every rank stores for itself, such as the loss scale."""

    @abstractmethod
    def _set_counters(self, counters: dict[str, Any]) -> None: ...


class Caller(nn.Module):
    """What DDP and DeepSpeed wrap: a whole use of the model, however often that calls it. They see only `model`."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model = model
        self._call_model = (forward,)  # in a tuple, lest a module be registered

    def forward(self, use: Callable[[Forward], Any]) -> Any:
        return use(*self._call_model)


def _like(target: Tensor, weight: Tensor) -> Tensor:
    return torch.view_as_complex(weight.contiguous()) if target.is_complex() else weight


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _saved(state: Mapping[str, Tensor], key: str, shape: Sequence[int]) -> Tensor:
    """One tensor of an engine's saved state."""
    if key not in state or (value := state[key]).shape != tuple(shape):
        raise InputError(
            f"The saved training state has no {key} of shape {list(shape)}. Resume with the model, engine, "
            "ZeRO stage, optimizer, precision and number of ranks that saved it, or start a new run."
        )
    return value
