"""Weights, batches and updates as all layers pass them, and the role of each of a model's tensors."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sitefold.errors import InputError
from sitefold.protocol.summaries import Layout

Weights = dict[str, Tensor]
"""CPU tensors under the plain model's own key names; floats are fp32 or fp64, and complex ones real pairs."""

Arguments = tuple[Tensor, ...] | dict[str, Tensor]
IGNORED = -100  # the label that torch's class losses pass over
PINNED = "sitefold_pinned"  # a model's attribute, with the keys of `Layout.pinned`


@dataclass(frozen=True)
class WholeScan:
    """All of a scan that a batch has only a patch of, for scoring by a sliding window."""

    image: Tensor  # [channels, x, y, z] on the planned grid, in fp16, on the CPU
    patch: tuple[int, ...]  # the size that the model trains on
    spacing: tuple[float, ...]  # of the scan's own grid, in mm
    shape: tuple[int, ...]  # of the scan's own grid
    read_mask: Callable[[], Tensor]  # the true mask on that grid: uint8, with 255 for void
    name: str = ""  # of the case, for the site's own files


@dataclass(frozen=True)
class Batch:
    """Named tensors with a row for each sample: the model's inputs, in the order of its arguments, and `labels`."""

    tensors: dict[str, Tensor]
    by_name: bool = False  # the names are those of the model's arguments
    full_mask: Callable[[int], Tensor] | None = None  # reads a row's mask at its own size: uint8, with 255 for void
    whole_scan: Callable[[int], WholeScan] | None = None  # reads the scan that a row is a patch of

    @classmethod
    def of(cls, inputs: Iterable[Tensor], labels: Tensor) -> "Batch":
        return cls({f"input{index}": tensor for index, tensor in enumerate(inputs)} | {"labels": labels})

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.named_inputs.values())

    @property
    def named_inputs(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name != "labels"}

    @property
    def arguments(self) -> Arguments:
        """What to call the model with: the inputs by name if they have names and are several, or else in order."""
        return self.named_inputs if self.by_name and len(self.tensors) > 2 else self.inputs

    @property
    def labels(self) -> Tensor:
        return self.tensors["labels"]

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self, which: slice) -> "Batch":
        return Batch({name: tensor[which] for name, tensor in self.tensors.items()}, self.by_name)

    def split(self, size: int) -> list["Batch"]:
        return [self.rows(slice(start, start + size)) for start in range(0, len(self), size)]


def tensor_roles(model: nn.Module) -> Layout:
    """Sort the keys of a model's `state_dict()` by their roles. `model.local` is not yet applied."""
    layout = Layout([], [])
    held_still = {id(buffer) for module in frozen_modules(model) for buffer in module.buffers(recurse=False)}
    pinned = getattr(model, PINNED, ())
    first_key: dict[int, str] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            layout.extra_state.append(key)
            continue
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.dtype == torch.complex128:
            raise InputError(
                f"The model's {key} is sparse, quantised or complex128, which a .safetensors file cannot hold. Keep it "
                "as a dense tensor of another type or, if it is a constant, register it with persistent=False."
            )
        if first_key.setdefault(id(tensor), key) != key:
            layout.aliases[key] = first_key[id(tensor)]
            continue
        if key in pinned:
            layout.pinned.append(key)
        elif isinstance(tensor, nn.Parameter):
            (layout.parameters if tensor.requires_grad else layout.frozen).append(key)
        else:
            (layout.frozen if id(tensor) in held_still else layout.buffers).append(key)
        if tensor.is_complex():
            layout.complex.append(key)
    return layout


def as_state_dict(layout: Layout, tensors: Weights) -> Weights:
    """Weights as their model's `state_dict()` has them: complex where it is, and under every tied key."""
    complex_keys = [key for key in layout.complex if key in tensors]
    whole = tensors | {key: torch.view_as_complex(tensors[key].contiguous()) for key in complex_keys}
    return whole | {alias: whole[key] for alias, key in layout.aliases.items() if key in whole}


def frozen_modules(model: nn.Module) -> list[nn.Module]:
    """Norm layers whose parameters are all frozen. They stay in eval mode, so their statistics are frozen too."""
    return [
        module
        for module in model.modules()
        if getattr(module, "track_running_stats", False)
        and (own := list(module.parameters(recurse=False)))
        and not any(parameter.requires_grad for parameter in own)
    ]


def placeholder(shape: torch.Size) -> Tensor:
    """A tensor that takes no memory, for a parameter whose values will be sent."""
    return torch.zeros(()).expand(shape)


def made_whole(model: nn.Module, device: torch.device) -> nn.Module:
    """Move a model to the device in fp32, and give each `placeholder` memory of its own."""
    for parameter in filter(torch.is_floating_point, model.parameters()):
        value = parameter.data.to(device, torch.float32)
        parameter.data = value.contiguous() if 0 in value.stride() else value
    return model.to(device)


def on_device(value: Any, device: torch.device) -> Tensor:
    """As `torch.as_tensor`. But that would copy a plain number to a GPU, and wait for the work queued there."""
    if isinstance(value, int | float):
        return torch.full((), value, device=device)
    return torch.as_tensor(value, device=device)


def to_weight(tensor: Tensor) -> Tensor:
    """A copy in the form that `Weights` holds."""
    tensor = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    dtype = torch.float32 if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor.dtype
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def delta_type(weight: Tensor) -> torch.dtype:
    """The type in which a change of this weight travels."""
    return weight.dtype if weight.is_floating_point() else torch.int64


def difference(new: Tensor, old: Tensor) -> Tensor:
    """`new - old`, in the `delta_type` of `old`. An unchanged infinity or NaN, as in a mask, gives 0.

    An infinity that has given way, as a running minimum's does, gives the new value; `Algorithm.finish` undoes that.
    """
    if not old.is_floating_point():
        return new.long() - old.long()
    before = old.to(new.dtype)
    unchanged = (new == before) | (new.isnan() & before.isnan())
    return (new - before.nan_to_num(torch.nan, 0, 0)).masked_fill_(unchanged, 0).to(old.dtype)


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes, for a checksum. A dense CPU tensor is not copied."""
    dense = tensor.detach().cpu().resolve_conj().contiguous()
    return dense.reshape(-1).view(torch.uint8).numpy().data if dense.numel() else memoryview(b"")


def mapped(tensor: Tensor, folder: Path) -> Tensor:
    """A copy of a CPU tensor in a nameless file, which takes no memory until it is read, and goes when it does."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(raw_bytes(tensor))
        file.flush()
        return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def model_hash(tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of a model's keys and values."""
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(key.encode())
        digest.update(raw_bytes(tensors[key]))
    return digest.hexdigest()


@dataclass(frozen=True)
class Update:
    """What one site learned in one round. Its tensors may be read from disk on each access."""

    site: str  # its name; "all sites" for the mean that a secure sum gives
    samples: int  # how many training samples the site has
    delta: Mapping[str, Tensor]  # trained minus received weights, as `difference` gives it
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # from `Algorithm.after_training`
    weight: float = field(default=0, kw_only=True)  # in the mean, by `federation.weighting`; left out, the samples
    steps: int | None = field(default=None, kw_only=True)  # None under a secure sum, or if a script does not tell

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", self.weight or self.samples)


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    """The tensors with this prefix before each key."""
    return {prefix + key: tensor for key, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    """The tensors whose keys have this prefix, without it."""
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
