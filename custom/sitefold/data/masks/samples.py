"""Batches of images with their masks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sitefold.data.base import Request
from sitefold.data.images.decoding import Unreadable
from sitefold.data.images.recipe import Recipe
from sitefold.data.loading import send
from sitefold.data.masks.mask_files import read_mask
from sitefold.data.sample_seeds import sample_bits
from sitefold.errors import InputError
from sitefold.settings.schema import Data
from sitefold.tensors import Batch


@dataclass(frozen=True, eq=False)
class MaskedImages:
    records: NDArray  # as `store.read_records` gives them
    classes: NDArray[np.int64]  # for each of a mask's values
    rows: Tensor  # those that belong to this subset
    recipe: Recipe
    files: list[Path]  # each record's mask
    data: Data

    def __len__(self) -> int:
        return len(self.rows)

    def class_labels(self) -> None:
        return None

    def subset(self, indices: Tensor) -> Self:
        return replace(self, rows=self.rows[indices])

    def relabelled(self, mapping: Tensor) -> Self:
        return replace(self, classes=np.where(self.classes < 0, -1, mapping.numpy().take(self.classes, mode="clip")))

    def with_columns(self, mapping: Tensor, count: int, unnamed: int) -> Self:
        raise TypeError("A mask has no column for each label.")

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        classes = self.classes.astype(np.int16)  # a quarter of int64's bytes on the way to a GPU
        for request in requests:
            rows = self.rows[request.indices].numpy()
            pixels, masks = self.records["pixels"][rows], classes[self.records["mask"][rows]]
            if request.seed is not None:
                for place, bits in enumerate(sample_bits(request.seed, rows).tolist()):
                    pixels[place], masks[place] = self._shifted_and_flipped(pixels[place], masks[place], bits)
            inputs = self.recipe.inputs(send(torch.from_numpy(pixels), device), rows, None)
            batch = Batch.of((inputs,), send(torch.from_numpy(masks), device).long())
            yield replace(batch, full_mask=partial(self._full_mask, rows))

    def _full_mask(self, rows: NDArray, place: int) -> Tensor:
        try:
            return torch.from_numpy(self.classes.astype(np.uint8)[read_mask(self.files[rows[place]], self.data)[0]])
        except Unreadable as reason:
            raise InputError(f"Cannot read {self.files[rows[place]]} any more: {reason}. Put it back.") from None

    def _shifted_and_flipped(self, pixels: NDArray, mask: NDArray, bits: int) -> tuple[NDArray, NDArray]:
        """Both alike, and only as far as `data.crop` and `data.flip` ask. What comes into view is mirrored, or void."""
        reach, side = self.recipe.shift * (self.recipe.augment and self.recipe.crop), self.recipe.size
        top, left = (part % (2 * reach + 1) for part in (bits >> 1, bits >> 32))

        def moved(array: NDArray, fill: int) -> NDArray:
            widths = [(reach, reach)] * 2 + [(0, 0)] * (array.ndim - 2)
            padded = (
                np.pad(array, widths, "reflect") if self.recipe.reflect else np.pad(array, widths, constant_values=fill)
            )
            return padded[top : top + side, left : left + side][:, :: -1 if bits & 1 and self.recipe.flip else 1]

        return moved(pixels, 0), moved(mask, -1)
