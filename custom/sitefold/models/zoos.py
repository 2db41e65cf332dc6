"""Models from torchvision and timm. Both are slow to import, so each is imported only when it is named."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sitefold.data.directories import offline
from sitefold.errors import InputError
from sitefold.messages import Preprocessing
from sitefold.models.first_weights import load_weights


def published_preprocessing(full_name: str) -> Preprocessing:
    """What the pretrained weights were trained with, as the library says today. It needs no download."""
    zoo, _, name = full_name.partition(":")
    if zoo == "timm":
        config = _timm_with(name).get_pretrained_cfg(name)
        if config is None:
            raise _no_weights(full_name, "timm publishes none")
        return Preprocessing(size=max(config.input_size[1:]), mean=list(config.mean), deviation=list(config.std))
    transform = _torchvision_with(name).get_model_weights(name)["DEFAULT"].transforms()
    return Preprocessing(size=transform.crop_size[0], mean=list(transform.mean), deviation=list(transform.std))


def _torchvision_with(name: str) -> Any:
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        raise InputError(f"model.name: torchvision has no classifier {name!r}.{nearest(name, known)}")
    return models


def build_torchvision(name: str, outputs: int, pretrained: bool, load: bool) -> nn.Module:
    models = _torchvision_with(name)
    # Their auxiliary heads would get no loss, and their published weights expect the inputs rescaled.
    special = {"aux_logits": False, "transform_input": pretrained, "init_weights": True}
    model = models.get_model(name, num_classes=outputs, **(special if name in ("googlenet", "inception_v3") else {}))
    if load:
        weights = models.get_model_weights(name)["DEFAULT"]
        if offline() and not Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2]).exists():
            raise _no_weights(f"torchvision:{name}", "SITEFOLD_OFFLINE forbids a download")
        try:
            state = models.get_model(name, weights=weights, progress=False).state_dict()
        except (OSError, RuntimeError) as error:
            raise _no_weights(f"torchvision:{name}", f"the download failed ({error})") from None
        state = {key: tensor for key, tensor in state.items() if not key.startswith("AuxLogits.")}
        load_weights(model, state, outputs, f"torchvision's {weights}")
    return model


def _timm_with(name: str) -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise InputError(f'model.name = "timm:{name}" needs timm: pip install timm.') from None
    if not timm.is_model(name):
        raise InputError(f"model.name: timm has no model {name!r}.{nearest(name, timm.list_models())}")
    tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
    if "." in name and name not in tagged:
        raise InputError(f"model.name: timm has no weights {name!r}.{nearest(name, tagged)}")
    return timm


def build_timm(name: str, outputs: int, load: bool) -> nn.Module:
    timm = _timm_with(name)
    if not load:
        return timm.create_model(name, num_classes=outputs)
    if not timm.list_pretrained(name.partition(".")[0] + ".*"):
        raise _no_weights(f"timm:{name}", "timm publishes none")
    overlay = {"file": _cached_timm_file(name, timm.get_pretrained_cfg(name))} if offline() else None
    try:
        return timm.create_model(name, pretrained=True, num_classes=outputs, pretrained_cfg_overlay=overlay)
    except Exception as error:  # the hub's client has its own families of network errors
        raise _no_weights(f"timm:{name}", f"the download failed ({error})") from None


def nearest(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, list(known), 1, 0.3))


def _cached_timm_file(name: str, config: Any) -> str:
    from huggingface_hub import try_to_load_from_cache

    for file in ("model.safetensors", config.hf_hub_filename or "pytorch_model.bin") if config.hf_hub_id else ():
        if isinstance(path := try_to_load_from_cache(config.hf_hub_id, file), str):
            return path
    raise _no_weights(f"timm:{name}", "SITEFOLD_OFFLINE forbids a download")


def _no_weights(name: str, reason: str) -> InputError:
    return InputError(
        f"The pretrained weights of {name} are not on this machine, and {reason}. "
        "Run once with a network, or give a file as model.checkpoint in place of model.pretrained."
    )
