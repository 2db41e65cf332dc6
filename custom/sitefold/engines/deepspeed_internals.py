"""Every use of a DeepSpeed name that its documentation does not promise, with the reason for it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.comm import comm
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def forbid_shared_memory_op() -> None:
    """On a CPU, `init_distributed` compiles this op for minutes, and no setting or variable turns it off."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def reduce_scatter_from_copies() -> None:
    """For a GPU over gloo, DeepSpeed copies the input back from the host last: over the result, a slice of it."""
    backend = comm.cdb

    def reduce_scatter(output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return type(backend).reduce_scatter_tensor(backend, output_tensor, input_tensor.clone(), **options)

    backend.reduce_scatter_tensor = reduce_scatter


def master_shards(engine: Any) -> list[Tensor]:
    """The tensors that the inner optimizer steps on this rank. Stage 3 lists them there only during a step."""
    if engine.zero_optimization_stage() == 3:
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [shard for group in engine.basic_optimizer.param_groups for shard in group["params"]]


def unsharded_masters(engine: Any) -> dict[int, Tensor]:
    """The masters of 16-bit stage 0, by their parameter's id. The `safe_*` functions do not know them."""
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() > 0 or not hasattr(optimizer, "fp16_groups"):
        return {}
    masters: dict[int, Tensor] = {}
    for index, group in enumerate(optimizer.fp16_groups):
        if hasattr(optimizer, "fp32_groups_flat"):  # with FusedAdam
            pieces = optimizer.fp32_groups_flat[index].detach().split([parameter.numel() for parameter in group])
        else:
            pieces = optimizer.fp32_groups[index]
        masters |= {id(p): piece.detach().view_as(p) for p, piece in zip(group, pieces, strict=True)}
    return masters


def values_and_masters(engine: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's part of each master, beside that part as the model has it. The `safe_*` functions give copies."""
    optimizer, unsharded = engine.optimizer, unsharded_masters(engine)
    if engine.zero_optimization_stage() == 3 and hasattr(optimizer, "fp16_groups"):
        optimizer.empty_partition_cache()
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat, strict=True):
            shards = list(map(own_shard, group))
            if sum(sizes := list(map(len, shards))) == len(flat):  # else either is on NVMe
                yield from zip(shards, flat.split(sizes), strict=True)
    for parameter in engine.module.parameters():
        if id(parameter) in unsharded:
            yield parameter, unsharded[id(parameter)]
        elif mapping := getattr(parameter, "_hp_mapping", None):
            part = mapping.lp_fragment_address
            yield parameter.flatten().narrow(0, part.start, part.numel), mapping.hp_fragment


def write_back_gathered_parameters(engine: Any) -> bool:
    """Stage 3 drops a gathered parameter, edits and all. False where it must: they are rounded, or lie on NVMe."""
    quantised = engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
    offloads = [one.device for one in (engine.zero_offload_optimizer(), engine.zero_offload_param()) if one]
    if quantised or engine.torch_autocast_enabled() or "nvme" in offloads:
        return False
    for parameter in engine.module.parameters():
        parameter.partition = partial(parameter.partition, has_been_updated=True)
    return True


def parameters_with_sharded_masters(engine: Any) -> set[int]:
    """Their ids. At stage 3 the `safe_*` functions raise for a parameter that the optimizer was not given."""
    if engine.zero_optimization_stage() == 3:
        return {id(parameter) for group in getattr(engine.optimizer, "fp16_groups", []) for parameter in group}
    return {id(parameter) for parameter in engine.module.parameters() if hasattr(parameter, "_hp_mapping")}


def full_shape(tensor: Tensor) -> torch.Size:
    """Stage 3 empties a parameter between uses."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def own_shard(tensor: Tensor) -> Tensor:
    """All of it, below stage 3. The `safe_*` functions reach only the shards of what trains."""
    return getattr(tensor, "ds_tensor", tensor)


@torch.no_grad()
def shard_one_by_one(
    module: torch.nn.Module, config: dict[str, Any], dtype: torch.dtype, device: torch.device, rank: int
) -> None:
    """What stage 3 would do to a whole model on the device, with no more than one whole parameter there.

    DeepSpeed shards rank 0's values, for which that rank would read them all. So it is given empty tensors, and each
    rank then copies its own part, which is all that it ever reads of a mapped file.
    """
    first: Any = None
    for parameter in module.parameters():
        value = parameter.data
        parameter.data = torch.empty(
            value.shape, dtype=dtype if value.is_floating_point() else value.dtype, device=device
        )
        if first is None:
            deepspeed.zero.Init(torch.nn.ParameterList([first := parameter]), config_dict_or_path=config, dtype=dtype)
        else:
            first.convert_to_zero_parameters([parameter])
        shard = own_shard(parameter).zero_()
        part = value.reshape(-1)[rank * len(shard) : (rank + 1) * len(shard)]
        shard[: len(part)] = part


def is_stand_in(parameter: Any) -> bool:
    """Whether stage 3 has emptied it, or is still filling it. Nothing public tells."""
    return parameter.ds_status != ZeroParamStatus.AVAILABLE and parameter.ds_numel > 0


def forget_gathered_parameters(engine: Any) -> None:
    """Make stage 3's next pass like its first: no parameter kept from the last, and none fetched ahead of its use."""
    engine.optimizer.empty_partition_cache()  # the engine's own method also collects garbage, which is slow
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


def loss_scale(engine: Any) -> list[float]:
    """What dynamic loss scaling has learned; empty without it. DeepSpeed offers it only inside a whole checkpoint."""
    scaler = _dynamic_scaler(engine)
    return [getattr(scaler, field) for field in _LOSS_SCALE_FIELDS] if scaler else []


def set_loss_scale(engine: Any, values: list[float]) -> None:
    if scaler := _dynamic_scaler(engine):
        for field, value in zip(_LOSS_SCALE_FIELDS, values, strict=True):
            setattr(scaler, field, value if field == "cur_scale" else int(value))


def _dynamic_scaler(engine: Any) -> Any:
    scaler = getattr(engine.optimizer, "loss_scaler", None) or getattr(engine.optimizer, "loss_scale_config", None)
    return scaler if getattr(scaler, "last_overflow_iter", None) is not None else None
