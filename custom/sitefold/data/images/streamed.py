"""Images that are decoded from disk for each batch, so that the set may be far larger than memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from sitefold.data.base import LabelledRows, Request
from sitefold.data.images.pictures import Unreadable, read_picture
from sitefold.data.images.recipe import Recipe
from sitefold.data.loading import read_ahead, send
from sitefold.data.sample_seeds import sample_bits
from sitefold.errors import InputError
from sitefold.tensors import Batch

MOST_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class _Order:
    """A batch for a worker. It carries its paths: a forked worker that read the whole list would come to copy it."""

    paths: list[str]
    rows: list[int]
    seed: int | None


@dataclass(frozen=True, eq=False)
class StreamedImages(LabelledRows):
    root: Path
    files: list[str]
    recipe: Recipe
    max_pixels: int
    workers: int | None

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        workers = min(torch.get_num_threads(), MOST_DEFAULT_WORKERS) if self.workers is None else self.workers
        read = partial(_read_order, self.recipe, self.max_pixels)
        for pixels, rows, seed in read_ahead(read, map(self._order, requests), workers, device):
            inputs = self.recipe.inputs(send(pixels, device), rows.numpy(), seed)
            yield Batch.of((inputs,), send(self.labels[rows], device))

    def _order(self, request: Request) -> _Order:
        rows = self.rows[request.indices].tolist()
        return _Order([f"{self.root}/{self.files[row]}" for row in rows], rows, request.seed)


def _read_order(recipe: Recipe, max_pixels: int, order: _Order) -> tuple[Tensor, Tensor, int | None]:
    rows = torch.tensor(order.rows)
    seeds = [None] * len(rows)
    if order.seed is not None and recipe.crops_as_it_decodes:
        seeds = sample_bits(order.seed, rows.numpy()).tolist()
    pixels = torch.empty(len(rows), recipe.size, recipe.size, recipe.channels, dtype=torch.uint8)
    for slot, path, seed in zip(pixels, order.paths, seeds, strict=True):
        try:
            slot.copy_(read_picture(path, recipe, max_pixels, seed)[0])
        except Unreadable as reason:
            raise InputError(f"{path} was readable when the run began, and now is not: {reason}.") from None
    return pixels, rows, order.seed
