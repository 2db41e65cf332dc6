"""Samples that lie whole in tensors, on the training device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sitefold.data.base import LabelledRows, Request
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.loading import take
from sitefold.tensors import Batch


@dataclass(frozen=True, eq=False)
class ResidentSamples(LabelledRows):
    inputs: tuple[Tensor, ...]  # with a recipe: one uint8 NHWC tensor
    recipe: ImagePreprocessing | None = None
    _uploaded: dict[torch.device, list[Tensor]] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, inputs: tuple[Tensor, ...], labels: Tensor, recipe: ImagePreprocessing | None = None
    ) -> "ResidentSamples":
        return cls(labels, torch.arange(len(labels)), inputs, recipe)

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        # The CPU reads the mapped cache in place, so that all ranks share one copy. A GPU gets this subset alone.
        in_place = device.type == "cpu"
        tensors = [*self.inputs, self.labels]
        if not in_place:
            if device not in self._uploaded:
                self._uploaded[device] = [tensor[self.rows].to(device) for tensor in tensors]
            tensors = self._uploaded[device]
        for request in requests:
            indices = request.indices.numpy()
            rows = self.rows.numpy()[indices]
            *inputs, labels = (take(tensor, rows if in_place else indices) for tensor in tensors)
            if self.recipe:
                inputs = [self.recipe.inputs(inputs[0], rows, request.seed)]
            yield Batch.of(tuple(inputs), labels)
