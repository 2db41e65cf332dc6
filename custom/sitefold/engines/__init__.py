"""Engines run a site's optimizer steps over its ranks. This makes one, or attaches to a script's own."""

import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sitefold.config.declarations import refuse
from sitefold.config.deepspeed_file import check_batch_sizes
from sitefold.config.engines import ENGINES
from sitefold.config.schema import Settings
from sitefold.engines.base import Engine, WeightAccess
from sitefold.engines.model_checks import check_trainable, refuse_max_norm
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks


def preload(name: str, device: torch.device | None = None) -> Callable[..., Engine]:
    """Import an engine's class, which may be slow. Give the device if it is known."""
    if name == "deepspeed":
        if not find_spec("deepspeed"):
            raise InputError('DeepSpeed is not installed. `pip install deepspeed`, or set train.engine = "ddp".')
        if device is not None or not torch.cuda.device_count():  # left to guess, DeepSpeed warns on every CPU
            os.environ.setdefault("DS_ACCELERATOR", device.type if device else "cpu")
    return pkgutil.resolve_name(ENGINES[name].implementation)


def create_engine(build: Callable[[], nn.Module], settings: Settings, ranks: Ranks) -> Engine:
    """The engine that the settings name, with `build`'s fp32 model. All but DDP on one rank need a process group."""
    spec = ENGINES[settings.train.engine]
    refuse(spec.refusals(settings))
    check_batch_sizes(settings, ranks.count)
    engine_class = preload(settings.train.engine, ranks.device)
    model = build()
    if spec.needs_process_group or ranks.count > 1:
        refuse_max_norm(model)
    check_trainable(model)
    return engine_class(model, settings, ranks)


def attach(model: nn.Module | Mapping[str, nn.Module], optimizer: Any, ranks: Ranks) -> WeightAccess:
    """Access to a script's weights, under DDP, FSDP2, DeepSpeed or compiled. `optimizer` is one, a list, or None."""
    if isinstance(model, Mapping):
        if any(_unwrapped(part)[1] is not None for part in model.values()):
            raise InputError("A Session takes one DeepSpeed engine. Put the models in one module, and wrap that.")
        model = nn.ModuleDict({name: _unwrapped(part)[0] for name, part in model.items()})
    plain, deepspeed_engine = _unwrapped(model)
    is_fsdp = _uses_fsdp2(plain)
    if deepspeed_engine is not None or is_fsdp or ranks.count > 1:
        refuse_max_norm(plain)
    if deepspeed_engine is not None:
        from sitefold.engines.deepspeed_weights import DeepSpeedWeights

        weights = DeepSpeedWeights(plain, ranks, deepspeed_engine)
        weights.follow_edits(refuse_lost_edits=True)
        return weights
    if not isinstance(optimizer, list | tuple):
        optimizer = [] if optimizer is None else [optimizer]
    if is_fsdp:
        from sitefold.engines.fsdp_weights import FsdpWeights

        sharded = FsdpWeights(plain, ranks, optimizer)
        sharded.refuse_missed_gradients()
        return sharded
    return WeightAccess(plain, ranks, optimizer)


def _uses_fsdp2(model: nn.Module) -> bool:
    """Whether `fully_shard` has sharded the model. Other ways to shard one are refused."""
    if any(_is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel") for module in model.modules()):
        raise InputError(
            "The model is wrapped in FullyShardedDataParallel (FSDP1), which Sitefold does not support. "
            "Use FSDP2: call torch.distributed.fsdp.fully_shard on each layer, and then on the model."
        )
    if any(_is_instance(module, "torch.distributed.fsdp", "FSDPModule") for module in model.modules()):
        return True
    for key, parameter in model.named_parameters():
        if _is_instance(parameter, "torch.distributed.tensor", "DTensor"):
            raise InputError(
                f"The model's {key} is a DTensor that fully_shard did not make, as in tensor parallelism, which "
                "Sitefold does not support. Shard the model with torch.distributed.fsdp.fully_shard alone."
            )
    return False


def _unwrapped(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """The plain module, and its DeepSpeed engine if it has one."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The Session's model is a {type(model).__name__}. Give a module, or a dict of them.")
    if _is_instance(model, "deepspeed", "DeepSpeedEngine"):
        return _unwrapped(model.get_submodule("module"))[0], model
    if _is_instance(model, "torch._dynamo", "OptimizedModule"):
        return _unwrapped(model.get_submodule("_orig_mod"))
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel | nn.DataParallel) else (model, None)


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the module's slow import: no instance can exist before it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
