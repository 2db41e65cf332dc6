"""This process's place among a site's ranks, and the few collectives that Sitefold needs. None of them pickles."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sitefold.lazy import LazyTensors
from sitefold.runtime.packing import from_bytes, to_bytes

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
        own = to_bytes(value if self.first else None)
        dist.broadcast(size := torch.tensor([len(own)], device="cpu"), src=0, group=self.host)
        dist.broadcast(message := _padded(own, int(size)), src=0, group=self.host)
        return value if self.first else from_bytes(message.numpy().tobytes(), self.device)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.count == 1:
            return [value]
        own = to_bytes(value)
        sizes = [int(size) for size in self._all(torch.tensor([len(own)], device="cpu"))]
        messages = zip(self._all(_padded(own, max(sizes))), sizes, strict=True)
        return [from_bytes(message.numpy()[:size].tobytes(), self.device) for message, size in messages]

    def _all(self, own: Tensor) -> list[Tensor]:
        dist.all_gather(everyone := [torch.empty_like(own) for _ in range(self.count)], own, group=self.host)
        return everyone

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
        forms = self.broadcast({key: (t.shape, t.new_empty(0)) for key, t in tensors.items() if self.first})

        def read(key: str) -> Tensor:
            shape, like = forms[key]
            tensor = tensors[key].contiguous() if self.first else like.new_empty(shape)
            if tensor.numel():
                dist.broadcast(tensor.reshape(-1).view(torch.uint8), src=0, group=self.host)
            return tensor

        return LazyTensors(forms, read)


def _padded(message: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(message.ljust(size)[:size]), dtype=torch.uint8)
