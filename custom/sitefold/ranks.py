"""This process's place among a site's ranks, and the few collectives that Sitefold needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sitefold.lazy import LazyTensors

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """With one rank there need be no process group, and every collective returns at once."""

    rank: int = 0
    count: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # Gloo, for all but `sum`: a rank that waits in an NCCL collective keeps its GPU spinning.
    host: Any = None

    @classmethod
    def current(cls, device: torch.device) -> "Ranks":
        """Collective. The default process group, if there is one."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls(device=device)
        return cls(dist.get_rank(), dist.get_world_size(), device, dist.new_group(backend="gloo"))

    @property
    def first(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        if self.count == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.host)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self.host)
        return values

    def sum(self, value: Tensor | int) -> Tensor:
        """Over all ranks, on the device, which the host does not wait for."""
        total = torch.as_tensor(value, device=self.device).to(torch.float32, copy=True)
        if self.count > 1:
            dist.all_reduce(total)
        return total

    def share(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The first rank's CPU tensors, on every rank."""
        return dict(self.stream(tensors))

    def stream(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """As `share`, but each tensor is sent as it is read: every rank must read the same ones, in one order."""
        if self.count == 1:
            return tensors
        forms = self.broadcast({key: (t.shape, t.dtype) for key, t in tensors.items() if self.first})

        def read(key: str) -> Tensor:
            shape, dtype = forms[key]
            tensor = tensors[key].contiguous() if self.first else torch.empty(shape, dtype=dtype)
            if shape.numel():
                dist.broadcast(tensor.reshape(-1).view(torch.uint8), src=0, group=self.host)
            return tensor

        return LazyTensors(forms, read)
