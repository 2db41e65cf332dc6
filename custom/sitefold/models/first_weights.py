"""Pretrained first weights: from a checkpoint, or from torchvision or timm, which are imported only when named."""

import difflib
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sitefold.data import offline
from sitefold.data.names import some_of
from sitefold.errors import InputError
from sitefold.protocol.summaries import Preprocessing
from sitefold.tensors import tensor_roles

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")  # where training scripts put the weights
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # of DistributedDataParallel and torch.compile


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The tensors in `model.checkpoint`. Nothing in the file is run."""
    if not path.is_file():
        raise InputError(f"model.checkpoint: there is no file {path}.")
    cure = "Give a .safetensors file, or one written by torch.save(model.state_dict(), path)."
    content: Any
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"is damaged or holds more than tensors ({type(error).__name__})"
        raise InputError(f"model.checkpoint: {path} {cause}. {cure}") from None
    content = content if isinstance(content, Mapping) else {}
    content = next((content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), Mapping)), content)
    tensors = {key: value for key, value in content.items() if isinstance(value, Tensor)}
    # Extra state that is no tensor stays as the model builds it.
    if not tensors or any(key not in tensors and not str(key).endswith("_extra_state") for key in content):
        raise InputError(f"model.checkpoint: {path} is not a state dict. {cure}")
    return tensors


def load_weights(model: nn.Module, weights: dict[str, Tensor], outputs: int, origin: str) -> None:
    """Load first weights. Every tensor must fit, except a head for other outputs: the model then keeps its own."""
    own = {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    for prefix in _WRAPPER_PREFIXES * 2:
        if all(key.startswith(prefix) for key in weights) and not any(key in own for key in weights):
            weights = {key.removeprefix(prefix): tensor for key, tensor in weights.items()}
    aliases = tensor_roles(model).aliases
    given = {aliases.get(key, key) for key in weights}
    missing = [key for key in own if aliases.get(key, key) not in given and not key.endswith("num_batches_tracked")]
    unknown = [key for key in weights if key not in own]
    misfits = [key for key in own if key in weights and own[key].shape != weights[key].shape]
    # The head is the last layer that has one row for each output.
    layers = [dict(layer.named_parameters(name, recurse=False)) for name, layer in model.named_modules()]
    heads = [list(layer) for layer in layers if {value.shape[:1] for value in layer.values()} == {(outputs,)}]
    head = heads[-1] if heads else []
    new_head = [key for key in misfits if key in head and own[key].shape[1:] == weights[key].shape[1:]]
    wrong = [key for key in misfits if key not in new_head]
    shapes = [f"{key} is {list(weights[key].shape)}, not {list(own[key].shape)}" for key in wrong]
    problems = {"it lacks ": missing, "the model has no ": unknown, "": shapes}
    if causes := [title + some_of(keys, 3) for title, keys in problems.items() if keys]:
        raise InputError(f"{origin} does not fit the model: {'; '.join(causes)}. Check model.name.")
    if new_head:
        sizes = f"a head of {len(weights[new_head[0]])} outputs. A new one of {outputs}"
        logging.getLogger(__name__).info("%s has %s replaces it (%s).", origin, sizes, some_of(new_head))
    model.load_state_dict({key: tensor for key, tensor in weights.items() if key not in new_head}, strict=False)


def published_preprocessing(full_name: str) -> Preprocessing:
    """The image size, mean and deviation that torchvision or timm lists for a model. It needs no download."""
    zoo, _, name = full_name.partition(":")
    if zoo == "timm":
        if (config := _import_timm(name).get_pretrained_cfg(name)) is None:
            raise _no_weights(name, "timm publishes none")
        return Preprocessing(size=max(config.input_size[1:]), mean=list(config.mean), deviation=list(config.std))
    transform = _import_torchvision(name).get_model_weights(name)["DEFAULT"].transforms()
    return Preprocessing(size=transform.crop_size[0], mean=list(transform.mean), deviation=list(transform.std))


def build_torchvision(name: str, outputs: int, pretrained: bool, load: bool) -> nn.Module:
    """A torchvision classifier, with its published weights if `load`."""
    models = _import_torchvision(name)
    # Their auxiliary heads would get no loss, and their published weights expect the inputs rescaled.
    special = {"aux_logits": False, "transform_input": pretrained, "init_weights": True}
    model = models.get_model(name, num_classes=outputs, **(special if name in ("googlenet", "inception_v3") else {}))
    if load:
        weights = models.get_model_weights(name)["DEFAULT"]
        if offline() and not Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2]).exists():
            raise _no_weights(name, "SITEFOLD_OFFLINE forbids a download")
        try:
            state = models.get_model(name, weights=weights, progress=False).state_dict()
        except (OSError, RuntimeError) as error:
            raise _no_weights(name, f"the download failed ({error})") from None
        state = {key: tensor for key, tensor in state.items() if not key.startswith("AuxLogits.")}
        load_weights(model, state, outputs, f"torchvision's {weights}")
    return model


def build_timm(name: str, outputs: int, load: bool) -> nn.Module:
    """A timm model, with its published weights if `load`."""
    timm = _import_timm(name)
    if not load:
        return timm.create_model(name, num_classes=outputs)
    if not timm.list_pretrained(name.partition(".")[0] + ".*"):
        raise _no_weights(name, "timm publishes none")
    overlay = {"file": _cached_timm_file(name, timm.get_pretrained_cfg(name))} if offline() else None
    try:
        return timm.create_model(name, pretrained=True, num_classes=outputs, pretrained_cfg_overlay=overlay)
    except Exception as error:  # the hub's client has its own families of network errors
        raise _no_weights(name, f"the download failed ({error})") from None


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or nothing."""
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, list(known), 1, 0.3))


def _import_torchvision(name: str) -> Any:
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        raise InputError(f"model.name: torchvision has no classifier {name!r}.{nearest(name, known)}")
    return models


def _import_timm(name: str) -> Any:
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


def _cached_timm_file(name: str, config: Any) -> str:
    from huggingface_hub import try_to_load_from_cache

    for file in ("model.safetensors", config.hf_hub_filename or "pytorch_model.bin") if config.hf_hub_id else ():
        if isinstance(path := try_to_load_from_cache(config.hf_hub_id, file), str):
            return path
    raise _no_weights(name, "SITEFOLD_OFFLINE forbids a download")


def _no_weights(name: str, reason: str) -> InputError:
    cure = "Run once with a network, or give a file as model.checkpoint in place of model.pretrained"
    return InputError(f"The pretrained weights of {name} are not on this machine, and {reason}. {cure}.")
