"""Smaller updates, with error feedback: what one round leaves out, the site adds to its next update.

All parameters travel as one flat vector, because each tensor of a message costs about 200 bytes of framing.
Buffers travel exactly. The names of the packed arrays start with a dot, which no key of a model can.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from sitefold.errors import BadUpdate
from sitefold.settings.schema import Federation
from sitefold.strategies.lazy import LazyTensors
from sitefold.strategies.validate import check_form, check_keys
from sitefold.tensors import Weights

Reader = Callable[[int, int], Tensor]
"""Gives the elements `start:stop` of the decoded flat vector."""


class Int8:
    """One byte an element, and one scale for each block."""

    BLOCK = 256
    KEYS = (".values", ".scales")

    def __init__(self, size: int) -> None:
        self.size = size
        self.blocks = math.ceil(size / self.BLOCK)

    def pack(self, flat: Tensor) -> Weights:
        blocks = torch.nn.functional.pad(flat, (0, -self.size % self.BLOCK)).view(self.blocks, self.BLOCK)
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
    """The largest elements, four bytes each: a bfloat16 value, and a 16-bit offset within its block."""

    BLOCK = 2**15
    KEYS = (".values", ".offsets", ".counts")

    def __init__(self, size: int, fraction: float) -> None:
        self.size = size
        self.kept = math.ceil(size * fraction)
        self.blocks = math.ceil(size / self.BLOCK)

    def pack(self, flat: Tensor) -> Weights:
        positions = flat.abs().topk(self.kept, sorted=False).indices.sort().values  # NaN counts as the largest
        return {
            ".values": flat[positions].bfloat16().view(torch.int16),  # numpy has no bfloat16
            ".offsets": (positions % self.BLOCK).short(),
            ".counts": torch.bincount(positions // self.BLOCK, minlength=self.blocks).int(),
        }

    def open(self, wire: Mapping[str, Tensor]) -> Reader:
        values = _take(wire, ".values", (self.kept,), torch.int16).view(torch.bfloat16)
        offsets = _take(wire, ".offsets", (self.kept,), torch.int16)
        counts = _take(wire, ".counts", (self.blocks,), torch.int32).tolist()
        if min(counts) < 0 or sum(counts) != self.kept:
            raise BadUpdate(f"its top-k counts do not add up to {self.kept} entries")
        entries = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        for block, entry in enumerate(entries):
            length = min(self.BLOCK, self.size - block * self.BLOCK)
            fenced = torch.cat([torch.tensor([-1]), offsets[entry].long(), torch.tensor([length])])
            if (fenced.diff() <= 0).any():
                raise BadUpdate("its top-k positions are repeated, out of order or outside the model")

        def read(start: int, stop: int) -> Tensor:
            dense = torch.zeros(stop - start)
            for block in range(start // self.BLOCK, math.ceil(stop / self.BLOCK)):
                positions = offsets[entries[block]].long() + (block * self.BLOCK - start)
                inside = (positions >= 0) & (positions < len(dense))
                dense[positions[inside]] = values[entries[block]][inside].float()
            return dense

        return read


def encode(
    delta: Weights, parameters: Sequence[str], federation: Federation, residual: Weights | None
) -> tuple[Weights, Weights | None]:
    """The tensors to send, and the residual to pass in next round."""
    if federation.compression == "none":
        return delta, None
    spans = _spans(delta, parameters)
    flat = torch.cat([delta[key].reshape(-1) for key in spans])
    if residual:
        for key, (start, stop) in spans.items():
            flat[start:stop] += residual[key].reshape(-1)
    codec = _codec(federation, len(flat))
    packed = codec.pack(flat)
    wire = packed | {key: tensor for key, tensor in delta.items() if key not in spans}
    read = codec.open(packed)
    left = {key: (flat[start:stop] - read(start, stop)).view(delta[key].shape) for key, (start, stop) in spans.items()}
    # The server will refuse a non-finite update. Carrying it forward would spoil every later one too.
    return wire, left if all(tensor.isfinite().all() for tensor in left.values()) else residual


def decode(
    wire: Mapping[str, Tensor], like: Weights, parameters: Sequence[str], federation: Federation
) -> Mapping[str, Tensor]:
    """The delta, expanded a key at a time when read; pass it to `check_tensors`. All sizes come from `like`."""
    if federation.compression == "none":
        return wire
    spans = _spans(like, parameters)
    codec = _codec(federation, sum(like[key].numel() for key in spans))
    check_keys(wire.keys(), [*codec.KEYS, *(key for key in like if key not in spans)])
    read = codec.open(wire)
    shapes = {key: weight.shape for key, weight in like.items()}
    return LazyTensors(shapes, lambda key: read(*spans[key]).view(shapes[key]) if key in spans else wire[key])


def _codec(federation: Federation, size: int) -> Int8 | TopK:
    return Int8(size) if federation.compression == "int8" else TopK(size, federation.topk_fraction)


def _spans(tensors: Weights, parameters: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Where each parameter lies in the flat vector. Sorted, so that site and server need not agree on an order."""
    keys = sorted(parameters)
    return dict(zip(keys, pairwise(accumulate((tensors[key].numel() for key in keys), initial=0)), strict=True))


def _take(wire: Mapping[str, Tensor], key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = wire[key]
    check_form(f"the compressed array {key}", tensor, shape, dtype)
    return tensor
