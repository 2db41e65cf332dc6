"""Loads and reads the weights of a DeepSpeed engine through its fp32 masters, which would undo `load_state_dict`.

DeepSpeed's undocumented names for shards, masters and the loss scale are used only here, each with its reason.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from deepspeed.comm import comm
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from sitefold.engines.base import WeightAccess
from sitefold.engines.model_checks import EDITED_WHILE_EMPTY, RefusePlaceholders
from sitefold.engines.optimizers import GradientCorrection, ScriptOptimizers
from sitefold.runtime.ranks import Ranks
from sitefold.tensors import to_weight

_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_EDIT_IS_LOST = (
    "under ZeRO stage 3 with NVMe offload, quantised weights or torch_autocast, where the next step would undo it. "
    "Take that out of the DeepSpeed configuration, or use stage 2."
)


class _DeepSpeedOptimizer(ScriptOptimizers):
    """The optimizer that steps the fp32 masters, and the dynamic loss scale, public only in a whole checkpoint."""

    def __init__(self, model: nn.Module, engine: Any) -> None:
        super().__init__(model, filter(None, [engine.basic_optimizer]))
        self._engine = engine
        self._first_loss_scale = self.loss_scale()

    def reset(self) -> None:
        super().reset()
        self.set_loss_scale(self._first_loss_scale)

    def state(self, whole: bool) -> dict[str, Any]:
        return super().state(whole) | {"loss_scale": self.loss_scale() if whole else None}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.set_loss_scale(state["loss_scale"])

    def loss_scale(self) -> list[float]:
        scaler = self._dynamic_scaler()
        return [getattr(scaler, field) for field in _LOSS_SCALE_FIELDS] if scaler else []

    def set_loss_scale(self, values: list[float] | None) -> None:
        if values and (scaler := self._dynamic_scaler()):
            for field, value in zip(_LOSS_SCALE_FIELDS, values, strict=True):
                setattr(scaler, field, value if field == "cur_scale" else int(value))

    def _dynamic_scaler(self) -> Any:
        optimizer = self._engine.optimizer
        scaler = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", None)
        return scaler if getattr(scaler, "last_overflow_iter", None) is not None else None

    def _stepped(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        return master_shards(self._engine)


class DeepSpeedWeights(WeightAccess):
    """Loads and reads the full weights of a DeepSpeed engine, ours or a script's, at any ZeRO stage."""

    name = "deepspeed"

    def __init__(self, model: nn.Module, ranks: Ranks, engine: Any) -> None:
        super().__init__(model, ranks)
        self.optimizers: _DeepSpeedOptimizer = _DeepSpeedOptimizer(model, engine)
        self._engine, self._stage = engine, engine.zero_optimization_stage()
        # These three go by a parameter's id.
        self._masters = _unsharded_masters(engine.optimizer) if self._stage == 0 else {}
        self._unrounded: dict[int, Tensor] = {}  # 16-bit parameters with no master, such as frozen ones, as loaded
        if self._stage == 3:  # the `safe_*` functions raise for a parameter that the optimizer was not given
            self._sharded = {id(one) for group in getattr(engine.optimizer, "fp16_groups", []) for one in group}
        else:
            self._sharded = {id(one) for one in engine.module.parameters() if hasattr(one, "_hp_mapping")}
        self._correction_hook, self._edit_check = ExitStack(), ExitStack()
        if ranks.count > 1 and torch.distributed.get_backend() == "gloo":
            _reduce_scatter_from_copies()

    def follow_edits(self, refuse_lost_edits: bool) -> None:
        """Keep a script's in-place edits of parameters. Those that stage 3 loses are looked for at steps 2^n."""
        if not (self._sharded or self._masters):
            return
        step, steps = self._engine.optimizer.step, 0
        is_lost: Callable[[Any], bool] = is_placeholder
        why = EDITED_WHILE_EMPTY
        if self._stage == 3 and _can_write_back(self._engine):
            for parameter in self._engine.module.parameters():  # or a gathered one is dropped, edits and all
                parameter.partition = partial(parameter.partition, has_been_updated=True)
        elif self._stage == 3:
            is_lost, why = lambda _: True, _EDIT_IS_LOST

        def step_from_edits(*arguments: Any, **named: Any) -> Any:
            nonlocal steps
            self._copy_edits_to_masters()
            result = step(*arguments, **named)
            steps += 1
            if refuse_lost_edits and self._stage == 3 and steps.bit_count() == 1:
                self._edit_check.enter_context(RefusePlaceholders(self.model.named_parameters(), is_lost, why))
            return result

        self._engine.optimizer.step = step_from_edits

    @torch.no_grad()
    def _copy_edits_to_masters(self) -> None:
        self._edit_check.close()
        for value, master in self._values_and_masters():
            value = value.to(master.device)
            torch.where(master.to(value.dtype) == value, master, value, out=master)

    def _values_and_masters(self) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's part of each parameter, and of its master. The `safe_*` functions would give copies."""
        optimizer = self._engine.optimizer
        if self._stage == 3 and self._sharded:
            optimizer.empty_partition_cache()
            for group, flat in zip(optimizer.fp16_groups, master_shards(self._engine), strict=True):
                shards = list(map(self._shard, group))
                if sum(sizes := list(map(len, shards))) == len(flat):  # else either is on NVMe
                    yield from zip(shards, flat.split(sizes), strict=True)
        for parameter in self._engine.module.parameters():
            if id(parameter) in self._masters:
                yield parameter, self._masters[id(parameter)]
            elif mapping := getattr(parameter, "_hp_mapping", None):
                part = mapping.lp_fragment_address
                yield parameter.flatten().narrow(0, part.start, part.numel), mapping.hp_fragment

    def _release_gathered_parameters(self) -> None:
        """Make stage 3's next pass like its first: no parameter kept from the last, and none fetched ahead."""
        self._engine.optimizer.empty_partition_cache()  # the engine's own method also collects garbage, which is slow
        coordinator = self._engine.optimizer.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()

    @torch.no_grad()
    def correct_gradients(self, mu: float, control: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        self._correction_hook.close()
        if not mu and not control:
            return
        shards = master_shards(self._engine)
        indices = {id(shard): index for index, shard in enumerate(shards)}
        stepped = {*self._sharded, *self._masters, *indices}
        weights = [shard.clone() for shard in shards]
        corrected = {key: one for key, one in self.model.named_parameters() if id(one) in stepped and key not in exempt}

        def as_shards(value: Callable[[str], Tensor]) -> list[Tensor]:
            """Written through the masters, a value lands where DeepSpeed's sharding puts each weight."""
            for shard in shards:
                shard.zero_()
            for key, parameter in corrected.items():
                self._write_master(parameter, value(key))
            written = [shard.clone() for shard in shards]
            for shard, weight in zip(shards, weights, strict=True):
                shard.copy_(weight)
            return written

        controls = as_shards(control.__getitem__) if control else []
        masks = as_shards(lambda key: torch.ones(self._shape(corrected[key]))) if mu and exempt else []
        correction = GradientCorrection(mu, weights if mu else [], controls, masks)

        def correct(optimizer: torch.optim.Optimizer, *_: Any) -> None:  # gradients are unscaled and clipped by now
            for group in optimizer.param_groups:
                for shard in group["params"]:
                    if shard.grad is not None:
                        correction.add(indices[id(shard)], shard)

        self._correction_hook.enter_context(self.optimizers.inner[0].register_step_pre_hook(correct))

    def _find(self, keys: Iterable[str]) -> dict[str, Tensor]:
        self._copy_edits_to_masters()  # those since the last step, before anything is read
        return super()._find(keys)

    def _shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size(getattr(tensor, "ds_shape", tensor.shape))  # stage 3 empties a parameter between uses

    def _shard(self, tensor: Tensor) -> Tensor:
        return getattr(tensor, "ds_tensor", tensor)  # the `safe_*` functions reach only the shards of what trains

    def _write(self, tensor: Tensor, value: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(tensor, modifier_rank=0):
            tensor.copy_(value)
        if id(tensor) in self._sharded or id(tensor) in self._masters:
            self._write_master(tensor, value)
        elif isinstance(tensor, nn.Parameter) and tensor.dtype in (torch.float16, torch.bfloat16):
            self._unrounded[id(tensor)] = to_weight(value)

    def _write_master(self, parameter: Tensor, value: Tensor) -> None:
        """Write this rank's share, with no communication. At stage 0 in fp32 a parameter is its own master."""
        if id(parameter) not in self._sharded:
            self._masters.get(id(parameter), parameter).copy_(value)
        elif self._stage < 3:
            utils.safe_set_full_fp32_param(parameter, value)
        else:  # the full form fails on the last rank when the size does not divide by the ranks
            size = utils.safe_get_local_fp32_param(parameter).numel()
            utils.safe_set_local_fp32_param(parameter, _share(value, size, self.ranks))

    def _read(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._sharded:
            return utils.safe_get_full_fp32_param(tensor)
        if id(tensor) in self._masters:
            return self._masters[id(tensor)]
        with deepspeed.zero.GatheredParameters(tensor):
            held = tensor.detach().clone()
        exact = self._unrounded.get(id(tensor))
        return exact if exact is not None and exact.to(held).equal(held) else held


def master_shards(engine: Any) -> list[Tensor]:
    """The fp32 tensors that the inner optimizer steps on this rank. Stage 3 lists them there only during a step."""
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [shard for group in engine.basic_optimizer.param_groups for shard in group["params"]]


def is_placeholder(parameter: Any) -> bool:
    """Whether stage 3 has emptied a parameter, or is still filling it. Nothing public tells."""
    return parameter.ds_status != ZeroParamStatus.AVAILABLE and parameter.ds_numel > 0


@torch.no_grad()
def shard_one_by_one(module: nn.Module, config: dict[str, Any], dtype: torch.dtype, ranks: Ranks) -> None:
    """Move a model to the device for stage 3, with no more than one whole parameter there at a time.

    DeepSpeed would have rank 0 read all values. So it shards empty tensors, and each rank copies in its own share.
    """
    parameters: list[Any] = list(module.parameters())
    for parameter in parameters:
        value = parameter.data
        kind = dtype if value.is_floating_point() else value.dtype
        parameter.data = torch.empty(value.shape, dtype=kind, device=ranks.device)
        if parameter is parameters[0]:
            deepspeed.zero.Init(nn.ParameterList([parameter]), config_dict_or_path=config, dtype=dtype)
        else:
            parameters[0].convert_to_zero_parameters([parameter])
        parameter.ds_tensor.copy_(_share(value, len(parameter.ds_tensor), ranks))
    for buffer in module.buffers():
        buffer.data = buffer.data.to(ranks.device)


def _share(value: Tensor, size: int, ranks: Ranks) -> Tensor:
    """This rank's `size` elements of a tensor, as stage 3 divides it: the last share is padded with zeros."""
    share = value.flatten()[ranks.rank * size : (ranks.rank + 1) * size]
    return share if len(share) == size else nn.functional.pad(share, (0, size - len(share)))


def _unsharded_masters(optimizer: Any) -> dict[int, Tensor]:
    """The masters of 16-bit stage 0, by their parameter's id. The `safe_*` functions do not know them."""
    masters: dict[int, Tensor] = {}
    for index, group in enumerate(getattr(optimizer, "fp16_groups", [])):
        if hasattr(optimizer, "fp32_groups_flat"):  # with FusedAdam
            pieces = optimizer.fp32_groups_flat[index].detach().split([parameter.numel() for parameter in group])
        else:
            pieces = optimizer.fp32_groups[index]
        masters |= {id(one): piece.detach().view_as(one) for one, piece in zip(group, pieces, strict=True)}
    return masters


def _can_write_back(engine: Any) -> bool:
    """Whether stage 3 can keep edits to gathered parameters: not if those are rounded, or lie on NVMe."""
    quantised = engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
    offloads = [one.device for one in (engine.zero_offload_optimizer(), engine.zero_offload_param()) if one]
    return not (quantised or engine.torch_autocast_enabled() or "nvme" in offloads)


def _reduce_scatter_from_copies() -> None:
    """For a GPU over gloo, DeepSpeed copies the input back from the host last: over the result, a slice of it."""
    backend = comm.cdb

    def reduce_scatter(output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return type(backend).reduce_scatter_tensor(backend, output_tensor, input_tensor.clone(), **options)

    backend.reduce_scatter_tensor = reduce_scatter
