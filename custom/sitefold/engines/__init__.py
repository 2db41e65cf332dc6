"""Makes the engine that the settings name, or reaches into the one that a user's script made."""

import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sitefold.config.deepspeed_file import check_batch_sizes
from sitefold.config.schema import Settings
from sitefold.engines.base import Engine, WeightAccess
from sitefold.engines.ddp import DdpEngine
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks


def preload(engine_name: str, device: torch.device | None = None) -> None:
    """Do the engine's slow imports now, while there is nothing else to do. Give the device if it is known."""
    if engine_name != "deepspeed":
        return
    if not find_spec("deepspeed"):
        raise InputError('DeepSpeed is not installed. `pip install deepspeed` (on Linux), or set train.engine = "ddp".')
    if device is not None or not torch.cuda.device_count():  # left to guess, DeepSpeed warns on every CPU
        os.environ.setdefault("DS_ACCELERATOR", device.type if device else "cpu")
    import_module("sitefold.engines.deepspeed_engine")


def create_engine(build: Callable[[], nn.Module], settings: Settings, ranks: Ranks) -> Engine:
    """The engine calls `build` for an fp32 model. Several ranks, and DeepSpeed always, need the default group."""
    deepspeed = settings.train.engine == "deepspeed"

    def build_checked() -> nn.Module:
        _refuse_max_norm(model := build(), spread=deepspeed or ranks.count > 1)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no parameter to train. Take a pattern out of model.freeze.")
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
                raise InputError(f"The model's {name} has sparse gradients, which no engine takes. Drop sparse=True.")
        return model

    check_batch_sizes(settings, ranks.count)
    if not deepspeed:
        return DdpEngine(build_checked, settings, ranks)
    preload("deepspeed", ranks.device)
    from sitefold.engines.deepspeed_engine import DeepSpeedEngine

    return DeepSpeedEngine(build_checked, settings, ranks)


def attach(model: nn.Module | Mapping[str, nn.Module], optimizer: Any, ranks: Ranks) -> WeightAccess:
    """Access to the weights inside a user's DDP, compiled or DeepSpeed model. `optimizer` is one, a list, or None."""
    if isinstance(model, Mapping):  # several models, by name, become one
        parts = {name: _unwrapped(part) for name, part in model.items()}
        if any(engine for _, engine in parts.values()):
            raise InputError("A Session takes one DeepSpeed engine. Put the models in one module, and wrap that.")
        model = nn.ModuleDict({name: one for name, (one, _) in parts.items()})
    plain, deepspeed_engine = _unwrapped(model)
    _refuse_max_norm(plain, spread=deepspeed_engine is not None or ranks.count > 1)
    if deepspeed_engine is None:
        several = optimizer if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        return WeightAccess(plain, ranks, several)
    from sitefold.engines.deepspeed_weights import DeepSpeedWeights

    weights = DeepSpeedWeights(plain, ranks, deepspeed_engine)
    weights.follow_edits(watched=True)
    return weights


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
    """Without the slow import: no instance can exist before it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_max_norm(model: nn.Module, spread: bool) -> None:
    for name, module in model.named_modules():
        if spread and isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"The model's {name} sets max_norm, which edits weights during the forward pass: each rank would edit "
                "the rows that it looks up, and they would drift apart. Drop max_norm and scale the looked-up "
                'rows instead (`rows.renorm(2, 0, max_norm)`), or use train.engine = "ddp" with train.ranks = 1.'
            )
