"""From settings to `deepspeed.initialize`: the device, the configuration and the optimizer."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.ops.adam import FusedAdam
from torch import Tensor, nn

from sitefold.engines import deepspeed_internals as internals
from sitefold.engines.precision import DTYPES
from sitefold.errors import InputError
from sitefold.ranks import Ranks
from sitefold.settings.deepspeed_file import DeepSpeedFile
from sitefold.settings.schema import Precision, Settings
from sitefold.tensors import made_whole

log = logging.getLogger(__name__)

_LARGEST_BUCKET = 50_000_000
_GATHERED = 2**23, 2**28  # the least and the most parameters that stage 3 may keep gathered


def initialize(module: nn.Module, settings: Settings, precision: Precision, ranks: Ranks) -> Any:
    _choose_accelerator(ranks.device)
    _check_gpu_can_run(precision, ranks.device)
    _quieten()
    internals.forbid_shared_memory_op()
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    file = DeepSpeedFile(settings.deepspeed.config) if settings.deepspeed.config else None
    trainable: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
    config = _config(settings, precision, ranks, file, elements=sum(parameter.numel() for parameter in trainable))
    if settings.deepspeed.zero_stage == 3:
        _limit_gathering(config["zero_optimization"], sum(map(torch.numel, module.parameters())) // ranks.count)
    if file:
        try:
            internals.check_config(config)
        except Exception as error:  # DeepSpeed raises anything from AssertionError to pydantic's own
            raise InputError(f"DeepSpeed refuses {file.path}. Correct what it names: {error}") from None
    with local_rank_of(ranks.device):
        if settings.deepspeed.zero_stage == 3:
            internals.shard_one_by_one(module, config, DTYPES[precision], ranks.device, ranks.rank)
            for buffer in module.buffers():
                buffer.data = buffer.data.to(ranks.device)
        else:
            for parameter in made_whole(module, ranks.device).parameters():
                parameter.data = parameter.data.contiguous()  # DeepSpeed cannot flatten channels_last weights
        optimizer = _optimizer(trainable, settings, ranks, torch_adam=bool(file and file.torch_adam))
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def _limit_gathering(zero: dict[str, Any], shard: int) -> None:
    """DeepSpeed's own limits of 10^9 would keep most models whole on every rank. `shard` counts a rank's elements."""
    most = min(max(shard // 8, _GATHERED[0]), _GATHERED[1])
    for name in ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size"):
        if name not in zero:  # DeepSpeed takes either spelling
            zero.setdefault(f"stage3_{name}", most)


def _config(
    settings: Settings, precision: Precision, ranks: Ranks, file: DeepSpeedFile | None, elements: int
) -> dict[str, Any]:
    train, stage = settings.train, settings.deepspeed.zero_stage
    config = file.passed_through() if file else {}
    zero = config.setdefault("zero_optimization", {})
    zero["stage"] = stage
    zero.setdefault("reduce_bucket_size", min(2 * elements, _LARGEST_BUCKET))  # the default takes 2 GB for any model
    offload = zero.pop("offload_optimizer", {})
    if settings.deepspeed.offload_optimizer:
        if stage == 0:
            raise InputError("deepspeed.offload_optimizer needs deepspeed.zero_stage 1, 2 or 3, and it is 0.")
        zero["offload_optimizer"] = {"pin_memory": ranks.device.type == "cuda"} | offload | {"device": "cpu"}
    for name in ("fp16", "bf16"):
        config.setdefault(name, {})["enabled"] = precision == name
    return config | {
        # Only DeepSpeed's own log reads this: a part of a batch may have any size.
        "train_micro_batch_size_per_gpu": max(
            1, train.site_batch_size(ranks.count) // ranks.count // train.accumulation
        ),
        "gradient_accumulation_steps": train.accumulation,
        "gradient_clipping": train.clip or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _optimizer(parameters: list[Tensor], settings: Settings, ranks: Ranks, torch_adam: bool) -> torch.optim.Optimizer:
    train = settings.train
    shared: dict[str, Any] = {"lr": train.lr, "weight_decay": train.weight_decay}
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=train.momentum, fused=True, **shared)
    shared |= {"betas": tuple(train.betas), "eps": train.eps}
    if ranks.device.type == "cuda" and not settings.deepspeed.offload_optimizer and not torch_adam:
        try:
            fused, failure = FusedAdam(parameters, adam_w_mode=train.optimizer == "adamw", **shared), None
        except Exception as error:  # a missing or mismatched toolchain fails in many ways
            fused, failure = None, f"{type(error).__name__}: {error}".splitlines()[0]
        failures = [failure for failure in ranks.gather(failure) if failure]  # all ranks must run the same one
        if fused is not None and not failures:
            return fused
        if ranks.first:
            log.warning(
                "DeepSpeed's FusedAdam could not be built (%s). PyTorch's fused Adam runs instead.", failures[0]
            )
    return (torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam)(parameters, fused=True, **shared)


def _quieten() -> None:
    """Two warnings that a user can do nothing about. The first would come with each collective of stage 3."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    logging.getLogger("DeepSpeed").addFilter(_not_about_sgd)


def _not_about_sgd(record: logging.LogRecord) -> bool:
    return "untested optimizer" not in record.getMessage()  # our tests hold SGD to a plain loop at every stage


def _choose_accelerator(device: torch.device) -> None:
    """DeepSpeed picks one when it is imported, and takes a GPU wherever it sees one."""
    if get_accelerator().device_name() == device.type:
        return
    if device.type != "cpu":
        raise InputError(
            f"This site trains on {device.type}, and DeepSpeed chose {get_accelerator().device_name()}. "
            "Unset DS_ACCELERATOR."
        )
    set_accelerator(CPU_Accelerator())


def _check_gpu_can_run(precision: Precision, device: torch.device) -> None:
    accelerator = get_accelerator()
    supported = {"fp16": accelerator.is_fp16_supported, "bf16": accelerator.is_bf16_supported}.get(precision)
    if device.type == "cuda" and supported and not supported():
        raise InputError(f'DeepSpeed cannot run {precision} on this GPU. Set train.precision = "fp32" for this site.')


@contextmanager
def local_rank_of(device: torch.device) -> Iterator[None]:
    """DeepSpeed takes LOCAL_RANK for the GPU's index, which it is not when ranks share a GPU."""
    before = os.environ["LOCAL_RANK"]
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if device.index is None else device.index)
    try:
        yield
    finally:
        os.environ["LOCAL_RANK"] = before
