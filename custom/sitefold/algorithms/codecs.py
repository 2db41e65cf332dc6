"""The codecs `int8` and `topk`. Each packs tensors as one flat vector, and opens it again for reading in parts."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sitefold.algorithms.updates import check_form
from sitefold.errors import BadUpdate
from sitefold.tensors import Weights

Reader = Callable[[int, int], Tensor]
"""Gives the elements `start:stop` of the decoded flat vector."""
_LARGEST_LOG = math.log(torch.finfo(torch.float32).max)


class Int8:
    """Quantisation to one byte an element, with one scale for each block."""

    BLOCK = 256
    KEYS = (".values", ".scales")

    def __init__(self, size: int) -> None:
        self.size = size
        self.blocks = math.ceil(size / self.BLOCK)

    def pack(self, parts: Sequence[Tensor]) -> Weights:
        blocks = torch.nn.functional.pad(_flat(parts), (0, -self.size % self.BLOCK)).view(self.blocks, self.BLOCK)
        scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        # A NaN or an infinity lives on in its block's scale.
        return {".values": (blocks / scales).nan_to_num_(0).round_().to(torch.int8), ".scales": scales}

    def open(self, wire: Mapping[str, Tensor]) -> Reader:
        values = _take(wire, ".values", (self.blocks, self.BLOCK), torch.int8)
        scales = _take(wire, ".scales", (self.blocks, 1), torch.float32)

        def read(start: int, stop: int) -> Tensor:
            rows = slice(start // self.BLOCK, math.ceil(stop / self.BLOCK))
            return values[rows].float().mul_(scales[rows]).view(-1).narrow(0, start % self.BLOCK, stop - start)

        return read


class TopK:
    """Top-k sparsification, at about a byte an element: a deflated bit mask says which, and four bits give each value.

    Coarse values leave room for more of them, and error feedback makes up the rounding.
    """

    LEVELS = 8  # magnitudes, which with a sign fill four bits
    BLOCK = 2**15
    KEYS = (".mask", ".codes", ".levels")

    def __init__(self, size: int, fraction: float) -> None:
        self.size = size
        self.most = math.ceil(size * fraction)

    def pack(self, parts: Sequence[Tensor]) -> Weights:
        flat, mask = _flat(parts), torch.zeros(self.size, dtype=torch.bool)
        mask[flat.abs().topk(self.most, sorted=False).indices] = True  # NaN counts as the largest
        mask &= flat != 0
        values = flat[mask]
        bins, levels = self._quantise(values.abs())
        codes = torch.nn.functional.pad(bins + self.LEVELS * (values < 0), (0, len(values) % 2)).to(torch.uint8)
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)  # a search for repeats is slower, and finds none
        deflated = deflater.compress(np.packbits(mask.numpy()).tobytes()) + deflater.flush()
        return {
            ".mask": torch.frombuffer(bytearray(deflated), dtype=torch.uint8),
            ".codes": codes[::2] << 4 | codes[1::2],
            ".levels": levels,
        }

    def _quantise(self, magnitudes: Tensor) -> tuple[Tensor, Tensor]:
        """Each one's bin, of equal widths in the logarithm, and each bin's mean. A NaN lives on in the last mean."""
        logs = magnitudes.log().nan_to_num_(nan=_LARGEST_LOG, posinf=_LARGEST_LOG)
        low, high = map(float, logs.aminmax()) if len(logs) else (0.0, 0.0)
        low = max(low, high - math.log(256))  # else one tiny entry would widen every bin
        bins = torch.bucketize(logs, torch.linspace(low, high, self.LEVELS + 1, dtype=logs.dtype)[1:-1], right=True)
        sums = bins.bincount(magnitudes.double(), self.LEVELS)
        return bins, (sums / bins.bincount(minlength=self.LEVELS).clamp_(min=1)).float()

    def open(self, wire: Mapping[str, Tensor]) -> Reader:
        packed = self._inflate(wire)

        def mask(start: int, stop: int) -> Tensor:
            bits = np.unpackbits(packed[start // 8 : math.ceil(stop / 8)])
            return torch.from_numpy(bits[start % 8 :][: stop - start].view(bool))

        blocks = pairwise([*range(0, self.size, self.BLOCK), self.size])
        before = list(accumulate((int(mask(*block).count_nonzero()) for block in blocks), initial=0))
        if before[-1] > self.most:
            raise BadUpdate(f"its top-k mask marks {before[-1]} entries, and topk_fraction allows {self.most}")
        codes = _take(wire, ".codes", (math.ceil(before[-1] / 2),), torch.uint8)
        levels = _take(wire, ".levels", (self.LEVELS,), torch.float32)
        signed = torch.cat([levels, -levels])

        def read(start: int, stop: int) -> Tensor:
            chosen = mask(start, stop)
            first = before[start // self.BLOCK] + int(mask(start - start % self.BLOCK, start).count_nonzero())
            pairs = codes[first // 2 : math.ceil((first + int(chosen.count_nonzero())) / 2)]
            own = torch.stack([pairs >> 4, pairs & 15], 1).view(-1)[first % 2 :]
            return signed.new_zeros(stop - start).masked_scatter_(chosen, signed[own.int()])

        return read

    def _inflate(self, wire: Mapping[str, Tensor]) -> NDArray[np.uint8]:
        """The mask's packed bits. It inflates no more than one for each weight, whatever the site sent."""
        deflated, length, inflater = wire[".mask"], math.ceil(self.size / 8), zlib.decompressobj()
        check_form("the compressed array .mask", deflated, (deflated.numel(),), torch.uint8)
        with suppress(zlib.error):
            longest = length + length // 100 + 64  # deflating adds far less
            packed = inflater.decompress(deflated[:longest].numpy().tobytes(), length + 1)
            if len(packed) == length and inflater.eof and not inflater.unused_data and len(deflated) <= longest:
                return np.frombuffer(packed, np.uint8)
        raise BadUpdate("its top-k mask is damaged, or is for a model of another size")


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1).float() for part in parts])


def _take(wire: Mapping[str, Tensor], key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = wire[key]
    check_form(f"the compressed array {key}", tensor, shape, dtype)
    return tensor
