"""Weights in and out of a model that every rank holds in full."""

import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sitefold.engines.script_optimizers import ScriptOptimizers
from sitefold.errors import InputError
from sitefold.ranks import Ranks
from sitefold.tensors import Weights, raw_bytes, to_weight

BUFFER_PREFIX = "buffer."


class PlainWeights:
    """A `WeightAccess`. Subclasses that shard parameters replace the methods that touch one."""

    def __init__(self, model: nn.Module, ranks: Ranks, optimizers: Sequence[Any] = ()) -> None:
        self.model = model
        self.ranks = ranks
        self.optimizers = ScriptOptimizers(model, optimizers)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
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
            elif isinstance(target, nn.Parameter):
                self._write_parameter(target, _like(target, value))
            else:
                target.copy_(_like(target, value))
        for key, value in made_up.items():
            owner, _, name = key.rpartition(".")
            if name == "_extra_state":
                self.model.get_submodule(owner).set_extra_state(value)
            else:
                self.model.load_state_dict({key: value}, strict=False)

    def read(self, keys: Sequence[str]) -> Weights:
        return dict(self.read_each(keys))

    @torch.no_grad()
    def read_each(self, keys: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        take_first_ranks(self._buffers().values(), self.ranks)
        for key, tensor in self._find(keys).items():
            yield key, to_weight(self._current(tensor))

    @torch.no_grad()
    def checksums(self, keys: Sequence[str], own_shards: bool = False) -> dict[str, int]:
        def content(value: Any) -> bytes | memoryview:
            if isinstance(value, Tensor):
                return raw_bytes(self._shard(value) if own_shards else self._current(value))
            return json.dumps(value, skipkeys=True, default=_plain).encode()

        return {key: zlib.crc32(content(value)) for key, value in self._find(keys).items()} if keys else {}

    def shapes(self) -> dict[str, torch.Size]:
        state = self.model.state_dict(keep_vars=True)
        return {key: self._weight_shape(tensor) for key, tensor in state.items() if isinstance(tensor, Tensor)}

    def reset_optimizer(self) -> None:
        self.optimizers.reset()

    def correct_gradients(self, pull: float, offset: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        assert not offset, "the settings' checks refuse such an algorithm for a script"
        self.optimizers.pull(pull, exempt)

    def _current(self, tensor: Tensor) -> Tensor:
        return self._read_parameter(tensor) if isinstance(tensor, nn.Parameter) else tensor

    def _weight_shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size([*self._shape(tensor), 2]) if tensor.is_complex() else self._shape(tensor)

    def _shape(self, tensor: Tensor) -> torch.Size:
        return tensor.shape

    def _shard(self, tensor: Tensor) -> Tensor:
        return tensor

    def _write_parameter(self, parameter: nn.Parameter, value: Tensor) -> None:
        parameter.copy_(value)

    def _read_parameter(self, parameter: nn.Parameter) -> Tensor:
        return parameter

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

    def _buffer_state(self) -> Weights:
        return {BUFFER_PREFIX + key: to_weight(buffer) for key, buffer in self._buffers().items()}

    @torch.no_grad()
    def _load_buffer_state(self, state: Mapping[str, Tensor]) -> None:
        for key, buffer in self._buffers().items():
            buffer.copy_(_like(buffer, saved(state, BUFFER_PREFIX + key, self._weight_shape(buffer))))


def _like(target: Tensor, weight: Tensor) -> Tensor:
    return torch.view_as_complex(weight.contiguous()) if target.is_complex() else weight


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def saved(state: Mapping[str, Tensor], key: str, shape: Sequence[int]) -> Tensor:
    """One tensor of an engine's saved state."""
    if key not in state or (value := state[key]).shape != tuple(shape):
        raise InputError(
            f"The saved training state has no {key} of shape {list(shape)}. Resume with the model, engine, "
            "ZeRO stage, optimizer, precision and number of ranks that saved it, or start a new run."
        )
    return value


@torch.no_grad()
def take_first_ranks(tensors: Iterable[Tensor], ranks: Ranks) -> None:
    """Overwrite each tensor with rank 0's."""
    if ranks.count == 1:
        return
    for tensor in filter(torch.numel, tensors):
        dense = tensor.to(ranks.device).contiguous()
        dist.broadcast(dense.view(-1).view(torch.uint8), src=0)  # as bytes: no backend takes every dtype
        if dense is not tensor:
            tensor.copy_(dense)
