"""The plain types that all layers share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]
"""CPU tensors under the plain model's own key names; the floating-point ones are fp32."""


@dataclass(frozen=True)
class Batch:
    """Named tensors with a row for each sample: the model's inputs, in the order of its arguments, and `labels`."""

    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, inputs: Iterable[Tensor], labels: Tensor) -> "Batch":
        return cls({f"input{index}": tensor for index, tensor in enumerate(inputs)} | {"labels": labels})

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(tensor for name, tensor in self.tensors.items() if name != "labels")

    @property
    def labels(self) -> Tensor:
        return self.tensors["labels"]

    def __len__(self) -> int:
        return len(self.labels)

    def split(self, size: int) -> list["Batch"]:
        pieces = zip(*(tensor.split(size) for tensor in self.tensors.values()), strict=True)
        return [Batch(dict(zip(self.tensors, piece, strict=True))) for piece in pieces]


@dataclass(frozen=True)
class Layout:
    """The role of each key of a model's `state_dict()`. Every key is in exactly one field."""

    parameters: list[str]
    buffers: list[str]
    frozen: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)  # a tied key, to the first key of its tensor

    @property
    def shared(self) -> list[str]:
        """The keys that travel each round."""
        return self.parameters + self.buffers

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        layout = cls([], [])
        held_still = {id(buffer) for module in frozen_modules(model) for buffer in module.buffers(recurse=False)}
        first_key: dict[int, str] = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if first_key.setdefault(id(tensor), key) != key:
                layout.aliases[key] = first_key[id(tensor)]
            elif isinstance(tensor, nn.Parameter):
                (layout.parameters if tensor.requires_grad else layout.frozen).append(key)
            else:
                (layout.frozen if id(tensor) in held_still else layout.buffers).append(key)
        return layout


def frozen_modules(model: nn.Module) -> list[nn.Module]:
    """Norm layers whose parameters are all frozen. They stay in eval mode, so their statistics are frozen too."""
    return [
        module
        for module in model.modules()
        if getattr(module, "track_running_stats", False)
        and (own := list(module.parameters(recurse=False)))
        and not any(parameter.requires_grad for parameter in own)
    ]


def to_weight(tensor: Tensor) -> Tensor:
    """A copy in the form that `Weights` holds."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def difference(new: Tensor, old: Tensor) -> Tensor:
    """`new - old`: fp32 for floats, int64 for the rest. An unchanged infinity, as in a mask, gives 0."""
    if not new.is_floating_point():
        return new.long() - old.long()
    return (new - old).masked_fill_(new == old, 0)


@dataclass(frozen=True)
class Update:
    """What one site learned in one round. Its tensors may be read from disk on each access."""

    site: str
    samples: int
    delta: Mapping[str, Tensor]  # trained minus received weights, as `difference` gives it
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # what the algorithm's site half sends along


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
