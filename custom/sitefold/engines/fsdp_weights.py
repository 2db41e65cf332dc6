"""Loads and reads the weights of a model that FSDP2's `fully_shard` has sharded, and stores its optimizers' shards."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from sitefold.engines.base import WeightAccess
from sitefold.engines.optimizers import ScriptOptimizers
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks


class FsdpWeights(WeightAccess):
    """Loads and reads the full weights of an FSDP2 model, ours or a script's."""

    name = "fsdp"

    def __init__(self, model: nn.Module, ranks: Ranks, optimizers: Sequence[Any] = ()) -> None:
        super().__init__(model, ranks)
        self.optimizers = _ShardedOptimizers(model, optimizers)
        self._gathered: dict[Tensor, str] = {}  # FSDP2's whole copies of the parameters, and the layer of each
        self._reshard()
        for key, parameter in model.named_parameters():
            _check_layout(key, parameter, ranks)
        stepped = {tensor for _, tensor in self.optimizers.all_stepped()}
        if stepped and stepped.isdisjoint(model.parameters()):
            raise InputError("The optimizer holds none of the model's sharded parameters. Make it after fully_shard.")

    def refuse_missed_gradients(self) -> None:
        """From now on, check a script's gradients before each step of its optimizers."""

        def note(name: str, layer: nn.Module, _: Any) -> None:
            for parameter in layer.parameters():
                if parameter.requires_grad and not isinstance(parameter, DTensor):
                    self._gathered[parameter] = name

        module: nn.Module
        for name, module in self.model.named_modules(prefix="model"):
            if isinstance(module, FSDPModule):
                module.register_forward_pre_hook(torch.compiler.disable(partial(note, name)))
        for optimizer in self.optimizers.inner:
            optimizer.register_step_pre_hook(lambda *_: self._check_all_reduced())

    def _check_all_reduced(self) -> None:
        """A gradient that FSDP2 has missed would count in the next step."""
        for parameter, name in self._gathered.items():
            if parameter.grad is not None:
                raise InputError(
                    f"FSDP2 missed a gradient of {name}, as it does when a layer runs under reentrant checkpointing "
                    "and once more. Call checkpoint with use_reentrant=False, or use DDP."
                )

    def read_each(self, keys: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        if not self.optimizers.inner:  # so no step has been checked
            self._check_all_reduced()
        return super().read_each(keys)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._reshard()
        super().load(weights)

    def correct_gradients(self, mu: float, control: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        self._reshard()
        super().correct_gradients(mu, control, exempt)

    def _reshard(self) -> None:
        """After a forward pass alone, gathered copies may stand in for the parameters. `state_dict` does this too."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _shard(self, tensor: Tensor) -> Tensor:
        return local_shard(tensor) if isinstance(tensor, DTensor) else tensor

    def _write(self, tensor: Tensor, value: Tensor) -> None:
        self._shard(tensor).copy_(share_of(value, tensor) if isinstance(tensor, DTensor) else value)

    def _read(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        on_device: Any = tensor.to(tensor.device_mesh.device_type)  # an offloaded shard lies on the host
        return on_device.full_tensor()


class _ShardedOptimizers(ScriptOptimizers):
    """Each rank stores its own shard of a DTensor in the state, as `{"shard": tensor}`."""

    def state(self, whole: bool) -> dict[str, Any]:
        state = super().state(whole)
        for (_, parameter), moments in zip(self.all_stepped(), state["moments"] or (), strict=False):
            for name, value in moments.items():
                if not isinstance(value, DTensor):
                    continue
                if (value.shape, value.placements) != (parameter.shape, parameter.placements):
                    raise InputError(
                        f"The optimizer's {name} is not sharded as its parameter is, so it cannot be stored. "
                        "Turn train.keep_optimizer off, or use an optimizer such as AdamW."
                    )
                moments[name] = {"shard": local_shard(value)}
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        for (_, parameter), moments in zip(self.all_stepped(), state["moments"] or (), strict=False):
            for name, value in moments.items():
                if not isinstance(value, dict):
                    continue
                if value["shard"].shape != local_shard(parameter).shape:
                    raise InputError("The stored optimizer has other shards. Resume with as many ranks as saved it.")
                moments[name] = torch.empty_like(parameter, dtype=value["shard"].dtype)
                local_shard(moments[name]).copy_(value["shard"])
        super().load_state(state)


@torch.no_grad()
def local_shard(sharded: Any) -> Tensor:
    """This rank's part of a DTensor, as a plain tensor in the same memory. It may be empty."""
    return sharded.to_local().detach()


def share_of(whole: Tensor, sharded: Any) -> Tensor:
    """The part of a whole tensor that this rank holds of `sharded`."""
    mesh, dim = sharded.device_mesh, sharded.placements[-1].dim
    size = -(-whole.shape[dim] // mesh.shape[-1])
    start = min(mesh.get_coordinate()[-1] * size, whole.shape[dim])
    return whole.narrow(dim, start, local_shard(sharded).shape[dim])


def _check_layout(key: str, parameter: Tensor, ranks: Ranks) -> None:
    if isinstance(parameter, DTensor):
        kinds = [type(placement) for placement in parameter.placements]
        if kinds not in ([Shard], [Replicate, Shard]) or parameter.device_mesh.size() != ranks.count:
            raise InputError(
                f"The model's {key} is a DTensor laid out as {parameter.placements} on {parameter.device_mesh.size()} "
                f"of {ranks.count} rank(s), as in tensor or pipeline parallelism, which Sitefold does not support. "
                "Use fully_shard alone, over all of the site's ranks."
            )
    elif parameter.requires_grad and ranks.count > 1:
        raise InputError(
            f"fully_shard does not manage the model's {key}, so each rank would train its own. Call fully_shard on "
            "the whole model too, after its layers, and with no trainable ignored_params."
        )
