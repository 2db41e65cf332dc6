"""The codec of `compression = "sparse"`: within a budget of bits, the parts of a change that carry most of it.

Those are singular directions of its matrices (`low_rank.py`), and single entries of what they leave
(`sparse_entries.py`). Each bit goes to whichever removes more of the squared error. All travel in one deflated array.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, islice, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sitefold.algorithms import low_rank, sparse_entries
from sitefold.algorithms.codecs import Reader
from sitefold.algorithms.low_rank import BITS_A_NUMBER, Factors, strongest_directions, tiles
from sitefold.algorithms.updates import check_form
from sitefold.errors import BadUpdate
from sitefold.tensors import Weights

_FEWEST_BITS = 2000  # about as many as the array's framing takes
_BITS_AN_ENTRY = 12  # for one more, where few are sent


class Sparse:
    """Packs tensors of these shapes into about `bits` for each weight. Its reader takes one tensor's span at a time."""

    KEYS = (".sparse",)

    def __init__(self, shapes: Sequence[torch.Size], bits: float) -> None:
        self._shapes, self._bits, self._size = shapes, bits, sum(shape.numel() for shape in shapes)
        self._budget = max(_FEWEST_BITS, bits * self._size)

    def pack(self, parts: Sequence[Tensor]) -> Weights:
        rest = [part.to(torch.float32, memory_format=torch.contiguous_format, copy=True) for part in parts]
        matrices = [tile for part in rest for tile in tiles(part)]
        directions = [strongest_directions(tile, self._bits) for tile in matrices]
        ranks = self._ranks(rest, matrices, [values for _, values in directions]) if matrices else []
        factors = [
            Factors.of(tile, vectors[:, :rank]) if rank else None
            for tile, (vectors, _), rank in zip(matrices, directions, ranks, strict=True)
        ]
        _add_products(matrices, factors, -1)
        sections = low_rank.to_sections(factors)
        spare = self._budget - 8 * len(deflate(sections, zlib.Z_HUFFMAN_ONLY)) if any(ranks) else self._budget
        # At least one, so that a NaN arrives and the server can say so.
        sections += sparse_entries.to_sections(rest, max(1, self._entries_within(spare)))
        return {".sparse": deflate(sections, zlib.Z_HUFFMAN_ONLY)}

    def _ranks(self, parts: Sequence[Tensor], matrices: Sequence[Tensor], values: Sequence[Tensor]) -> list[int]:
        """How many directions of each tile fit the budget, together with all entries that gain as much for a bit."""
        owners = torch.arange(len(values)).repeat_interleave(torch.tensor([len(own) for own in values]))
        costs = BITS_A_NUMBER * torch.tensor([sum(tile.shape) for tile in matrices], dtype=torch.float32)[owners]
        gains, order = (torch.cat(list(values)).square() / costs).sort(descending=True, stable=True)
        entries = sparse_entries.count_above(parts, (gains * _BITS_AN_ENTRY).sqrt())
        spent = costs[order].double().cumsum(0).numpy() + sparse_entries.bits_for(entries, self._size)
        return owners[order[: np.count_nonzero(spent <= self._budget)]].bincount(minlength=len(values)).tolist()

    def _entries_within(self, bits: float) -> int:
        return bisect_right(range(1, self._size + 1), bits, key=lambda n: float(sparse_entries.bits_for(n, self._size)))

    def open(self, wire: Mapping[str, Tensor]) -> Reader:
        tiled = [[tile.shape for tile in tiles(torch.empty(shape, device="meta"))] for shape in self._shapes]
        shapes, most = [shape for own in tiled for shape in own], self._entries_within(self._budget)
        longest = 6 * len(shapes) + int(self._budget / 2) + sparse_entries.most_bytes(most, self._size)
        factors, rest = low_rank.from_sections(inflate(wire, ".sparse", longest), shapes)
        read_entries, unread = sparse_entries.from_sections(rest, most, self._size), iter(factors)
        spans = pairwise(accumulate((shape.numel() for shape in self._shapes), initial=0))
        tensors = {
            span: (shape, list(islice(unread, len(own))))
            for span, shape, own in zip(spans, self._shapes, tiled, strict=True)
        }

        def read(start: int, stop: int) -> Tensor:
            (shape, own), dense = tensors[start, stop], read_entries(start, stop)
            _add_products(tiles(dense.view(shape)), own, 1)
            return dense

        return read


def _add_products(matrices: Sequence[Tensor], factors: Sequence[Factors | None], sign: int) -> None:
    for tile, own in zip(matrices, factors, strict=True):
        if own:
            tile.add_(own.product(), alpha=sign)


def deflate(sections: Iterable[bytes | memoryview], strategy: int) -> Tensor:
    """The sections as one array of zlib's format. Each starts a block, and so has a Huffman code of its own."""
    deflater, deflated = zlib.compressobj(strategy=strategy), bytearray()
    for section in sections:
        deflated += deflater.compress(section) + deflater.flush(zlib.Z_BLOCK)
    return torch.frombuffer(deflated + deflater.flush(), dtype=torch.uint8)


def inflate(wire: Mapping[str, Tensor], key: str, most: int) -> NDArray[np.uint8]:
    """Undo `deflate`. It makes no more than `most` bytes, whatever was sent."""
    deflated, inflater = wire[key], zlib.decompressobj()
    check_form(f"the compressed array {key}", deflated, (deflated.numel(),), torch.uint8)
    if len(deflated) <= most + most // 100 + 64:  # deflating adds far less
        with suppress(zlib.error):
            data = inflater.decompress(deflated.contiguous().numpy().data, most + 1)
            if len(data) <= most and inflater.eof and not inflater.unused_data:
                return np.frombuffer(data, np.uint8)
    raise BadUpdate(f"the compressed array {key} is damaged, or is for a larger model")
