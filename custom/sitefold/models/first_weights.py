"""Starting a model from weights that were trained elsewhere."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sitefold.data.names import some_of
from sitefold.errors import InputError
from sitefold.tensors import Layout

_NESTS = ("state_dict", "model_state_dict", "model", "module")  # where training scripts put the weights
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # of DistributedDataParallel and torch.compile

log = logging.getLogger(__name__)


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Tensors alone: nothing in the file is run."""
    if not path.is_file():
        raise InputError(f"model.checkpoint: there is no file {path}.")
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"model.checkpoint: {path} is damaged or holds more than tensors ({type(error).__name__}). "
            "Give a .safetensors file, or one written by torch.save(model.state_dict(), path)."
        ) from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _NESTS if isinstance(content.get(key), Mapping)), content)
    if isinstance(content, Mapping):  # extra state that is no tensor stays as the model builds it
        content = {k: v for k, v in content.items() if isinstance(v, Tensor) or not str(k).endswith("_extra_state")}
    if not isinstance(content, Mapping) or not content or not all(isinstance(t, Tensor) for t in content.values()):
        raise InputError(
            f"model.checkpoint: {path} is not a state dict. Save it with torch.save(model.state_dict(), path)."
        )
    return dict(content)


def load_weights(model: nn.Module, weights: dict[str, Tensor], outputs: int, origin: str) -> None:
    """Every tensor must fit, except a head for another number of outputs: the model keeps its own."""
    own = {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    for prefix in _WRAPPER_PREFIXES * 2:
        if all(key.startswith(prefix) for key in weights) and not any(key in own for key in weights):
            weights = {key.removeprefix(prefix): tensor for key, tensor in weights.items()}
    aliases = Layout.of(model).aliases
    given = {aliases.get(key, key) for key in weights}
    missing = [key for key in own if aliases.get(key, key) not in given and not key.endswith("num_batches_tracked")]
    unknown = [key for key in weights if key not in own]
    misfits = [key for key in own if key in weights and own[key].shape != weights[key].shape]
    new_head = [
        key for key in _head_keys(model, outputs) if key in misfits and own[key].shape[1:] == weights[key].shape[1:]
    ]
    shapes = [
        f"{key} is {list(weights[key].shape)}, not {list(own[key].shape)}" for key in misfits if key not in new_head
    ]
    problems = [
        f"{title}{some_of(keys, 3)}"
        for title, keys in (("it lacks ", missing), ("the model has no ", unknown), ("", shapes))
        if keys
    ]
    if problems:
        raise InputError(f"{origin} does not fit the model: {'; '.join(problems)}. Check model.name.")
    if new_head:
        found = len(weights[new_head[0]])
        log.info(
            "%s has a head of %d outputs. A new one of %d replaces it (%s).", origin, found, outputs, some_of(new_head)
        )
    model.load_state_dict({key: tensor for key, tensor in weights.items() if key not in new_head}, strict=False)


def _head_keys(model: nn.Module, outputs: int) -> list[str]:
    """The parameters of the last layer that has one row for each output."""
    for name, module in reversed(list(model.named_modules())):
        own = dict(module.named_parameters(name, recurse=False))
        if own and all(parameter.shape[:1] == (outputs,) for parameter in own.values()):
            return list(own)
    return []
