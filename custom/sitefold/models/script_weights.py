"""A script's model where only its tensors are at hand: a module that holds them, and `model.checkpoint` laid over."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from sitefold.config.schema import Model
from sitefold.errors import InputError
from sitefold.models.first_weights import load_weights, read_checkpoint
from sitefold.protocol.summaries import Layout
from sitefold.tensors import Weights, as_state_dict, to_weight


def module_holding(state: Mapping[str, Tensor]) -> nn.Module:
    """A module with this state dict and no forward pass. Integers and norm layers' statistics are its buffers."""
    root, parameters = nn.Module(), dict[int, nn.Parameter]()
    for key, tensor in state.items():
        *path, name = key.split(".")
        owner = root
        for part in path:
            if part not in dict(owner.named_children()):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        if name in ("running_mean", "running_var") or not (tensor.is_floating_point() or tensor.is_complex()):
            owner.register_buffer(name, tensor)
        else:
            owner.register_parameter(name, parameters.setdefault(id(tensor), nn.Parameter(tensor)))  # ties stay
    return root


def from_checkpoint(layout: Layout, built: Weights, model: Model) -> Weights:
    """The weights that a script built, replaced by those of `model.checkpoint` under the rules of `load_weights`."""
    assert model.checkpoint
    keys = layout.frozen + layout.shared + layout.personal
    for key in layout.personal:
        if built[key].is_floating_point():  # only its shape is known here
            built[key].fill_(torch.nan)
    module = module_holding(as_state_dict(layout, {key: built[key] for key in keys}))
    head = built[layout.parameters[-1]].shape if layout.parameters else ()
    outputs = model.outputs or next(iter(head), 0)
    load_weights(module, read_checkpoint(Path(model.checkpoint)), outputs, model.checkpoint)
    state = module.state_dict()
    if unset := [key for key in layout.personal if state[key].isnan().any()]:
        raise InputError(f"{model.checkpoint} has no values that fit {unset[0]}, which model.local names.")
    return {key: to_weight(state[key]) for key in keys}
