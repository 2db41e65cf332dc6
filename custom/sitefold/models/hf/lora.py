"""LoRA adapters (`[lora]`) by peft, on a base model that never changes."""

import warnings
from collections import Counter
from typing import Any

import peft
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
from torch import nn
from transformers.pytorch_utils import Conv1D

from sitefold.config.schema import Lora
from sitefold.data.names import some_of
from sitefold.errors import InputError
from sitefold.tensors import PINNED

_ALL_LINEAR = "all-linear"
_ADAPTABLE = (nn.Linear, Conv1D, nn.Conv2d, nn.Embedding)
_DRAWN_AT_RANDOM = (".lora_A.", ".lora_embedding_B.")  # the other factor starts as zero


def with_adapters(model: Any, lora: Lora, trained_whole: list[str], task_type: str | None) -> nn.Module:
    """Wrap a model so that only its adapters and the modules in `trained_whole` train, in fp32."""
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora),
        modules_to_save=trained_whole or None,
        task_type=task_type,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer as that needs it
            adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"peft refuses lora.targets: {' '.join(str(error).split())[:300]}") from None
    trained = {key: parameter for key, parameter in adapted.named_parameters() if parameter.requires_grad}
    setattr(adapted, PINNED, adapted.state_dict(keep_vars=True).keys() - trained.keys())
    for key, parameter in trained.items():
        parameter.data = parameter.data.float()
        parameter.requires_grad_(not (lora.frozen_a and any(part in key for part in _DRAWN_AT_RANDOM)))
    return adapted


def _targets(model: Any, lora: Lora) -> list[str] | str | None:
    """The checked `lora.targets`. peft would pass over a name that matches nothing, as long as another does."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, _ADAPTABLE)}
    kinds = sorted({name.rpartition(".")[2] for name in layers if not name[-1].isdigit()})
    choice = f'Its layers are {some_of(kinds, 20)}; ["{_ALL_LINEAR}"] takes all linear ones.'
    if lora.targets == [_ALL_LINEAR]:
        return _ALL_LINEAR
    if not lora.targets and model.config.model_type not in USUAL_TARGETS:
        raise InputError(f"peft knows no usual layers of a {model.config.model_type} model: set lora.targets. {choice}")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for target in lora.targets or ():
        if not (matched := [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]):
            raise InputError(f"lora.targets: {target!r} matches no layer of the model. {choice}")
        if any(uses[id(layer.weight)] > 1 for layer in matched):
            raise InputError(f"lora.targets: {target!r} shares its weights, so it cannot be merged. Leave it out.")
    return lora.targets
