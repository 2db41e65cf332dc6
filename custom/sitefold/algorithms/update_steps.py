"""The steps that tensors pass as they are sent (compression, and the cap on the norm), and the `Chain` that runs them.

Compression has error feedback: what one round leaves out stays with the sender, and goes with a later one.
All parameters travel as one flat vector, because each tensor of a message costs about 200 bytes of framing.
Buffers travel exactly. The names of the packed arrays start with a dot, which no key of a model can.
"""

import logging
import math
import statistics
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sitefold.algorithms.updates import CheckedUpdate, Increment, UpdateStep, check_form, check_keys, norm
from sitefold.config.schema import FederationSettings
from sitefold.errors import BadUpdate, StateError
from sitefold.protocol.messages import LazyTensors
from sitefold.tensors import Weights, model_hash, with_prefix

log = logging.getLogger(__name__)
Reader = Callable[[int, int], Tensor]
"""Gives the elements `start:stop` of the decoded flat vector."""
_LARGEST_LOG = math.log(torch.finfo(torch.float32).max)
_HASHES = ".hashes"  # a row for the model that a change starts from, if it is one, and a last for the model meant


class Int8:
    """Quantisation to one byte an element, with one scale for each block."""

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
    """Top-k sparsification, at about a byte an element: a deflated bit mask says which, and four bits give each value.

    Coarse values leave room for more of them, and error feedback makes up the rounding.
    """

    LEVELS = 8  # magnitudes, which with a sign fill four bits
    BLOCK = 2**15
    KEYS = (".mask", ".codes", ".levels")

    def __init__(self, size: int, fraction: float) -> None:
        self.size = size
        self.most = math.ceil(size * fraction)

    def pack(self, flat: Tensor) -> Weights:
        mask = torch.zeros(self.size, dtype=torch.bool)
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
        bins = torch.bucketize(logs, torch.linspace(low, high, self.LEVELS + 1)[1:-1], right=True)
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
            return torch.zeros(stop - start).masked_scatter_(chosen, signed[own.int()])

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


class Compression(UpdateStep):
    """Compresses a site's update as `federation.compression` says, and keeps the residual for its next round."""

    keeps = "residual/"

    def resume(self, kept: Weights, received: Weights) -> Weights:
        """Start from the global weights plus the residual, so that the site does not learn that part twice."""
        if not math.hypot(*map(norm, kept.values())) <= math.hypot(*(norm(received[key]) for key in kept)):
            # Every later round would start from that wreck, since a refused update does not replace it.
            log.warning("Training diverged in this site's last round, so what compression left unsent is dropped.")
            return {}
        return {key: left + received[key] for key, left in kept.items()}

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        spans = _spans(tensors, self.parameters)
        flat = torch.cat([tensors[key].reshape(-1).float() for key in spans])
        codec = self._codec(len(flat))
        packed = codec.pack(flat)
        wire = packed | {key: tensor for key, tensor in tensors.items() if key not in spans}
        read = codec.open(packed)
        return wire, {key: tensors[key] - read(*span).view(tensors[key].shape) for key, span in spans.items()}

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        """The update, which is expanded a tensor at a time as it is read."""
        spans = _spans(like, self.parameters)
        codec = self._codec(sum(like[key].numel() for key in spans))
        check_keys(wire.keys(), [*codec.KEYS, *(key for key in like if key not in spans)])
        read = codec.open(wire)
        forms = {key: (like[key].shape, like[key].dtype) for key in spans}

        def expand(key: str) -> Tensor:
            if key not in spans:
                return wire[key]
            shape, dtype = forms[key]
            return read(*spans[key]).view(shape).to(dtype)

        return LazyTensors(like, expand)

    def _codec(self, size: int) -> Int8 | TopK:
        return Int8(size) if self.federation.compression == "int8" else TopK(size, self.federation.topk_fraction)


def _spans(tensors: Weights, parameters: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Where each parameter lies in the flat vector. Sorted, so that site and server need not agree on an order."""
    keys = sorted(parameters)
    return dict(zip(keys, pairwise(accumulate((tensors[key].numel() for key in keys), initial=0)), strict=True))


def _take(wire: Mapping[str, Tensor], key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = wire[key]
    check_form(f"the compressed array {key}", tensor, shape, dtype)
    return tensor


def _hashes(*models: Mapping[str, Tensor]) -> Tensor:
    return torch.tensor([list(bytes.fromhex(model_hash(model))) for model in models], dtype=torch.uint8)


class BroadcastCompression(UpdateStep):
    """Sends the global model as a compressed change from the one before. Hashes show that both ends have the same."""

    is_incremental = True

    def __init__(self, federation: FederationSettings, parameters: Sequence[str]) -> None:
        super().__init__(federation, parameters)
        down = {"compression": federation.broadcast_compression, "topk_fraction": federation.broadcast_fraction}
        self._codec, self._trainable = Compression(federation.model_copy(update=down), parameters), set(parameters)

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        """The whole model, for a site that does not hold the last one."""
        return tensors | {_HASHES: _hashes(tensors)}, {}

    def encode_change(self, held: Weights, wanted: Weights) -> Increment:
        """Parameters go as their compressed change, and buffers as their values."""
        change = {key: one - held[key] if key in self._trainable else one for key, one in wanted.items()}
        wire, unsent = self._codec.encode(change)
        weights = self._apply(held, wire)
        return Increment(wire | {_HASHES: _hashes(held, weights)}, weights, unsent)

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        """Rebuild the global model, from a whole one or a change. The site may have applied that change already."""
        wire = dict(wire)
        *start, end = wire.pop(_HASHES)
        if start:
            if (own := _hashes(like)[0]).equal(end):
                return like
            if not own.equal(start[0]):
                raise StateError("This site has lost the last global model. The next round or --resume brings it.")
        model = self._apply(like, wire) if start else wire
        if not _hashes(model)[0].equal(end):
            raise StateError(
                "The global model has another hash here than at the server. A filter on the tasks' data cannot go "
                "with federation.broadcast_compression: remove one of them."
            )
        return model

    def _apply(self, held: Weights, change: Mapping[str, Tensor]) -> Weights:
        found = self._codec.decode(change, held)
        return {key: held[key] + found[key] if key in self._trainable else found[key] for key in held}


class NormCap(UpdateStep):
    """Scales an update down until its parameters' L2 norm is at most the limit (Sun et al., 2019).

    Float buffers shrink by the same factor, and have a cap of their own. Honest BatchNorm statistics can move much
    further than the parameters do, so that cap is the limit or the middle site's norm, whichever is larger.
    Integer buffers, such as step counters, are left alone.
    """

    def review(self, updates: list[CheckedUpdate], weights: Weights) -> list[CheckedUpdate]:
        limit, trainable, capped = self.federation.max_update_norm or math.inf, set(self.parameters), []
        buffers = [key for key, weight in weights.items() if key not in trainable and weight.is_floating_point()]
        buffer_norms = [update.norm(buffers) for update in updates]
        buffer_limit = max(limit, statistics.median_low(buffer_norms)) if len(updates) > 1 else limit
        for update, buffer_norm in zip(updates, buffer_norms, strict=True):
            scale = limit / max(limit, update.norm(self.parameters))
            buffer_scale = min(scale, buffer_limit / max(buffer_limit, buffer_norm))
            scales = dict.fromkeys(self.parameters, scale) | dict.fromkeys(buffers, buffer_scale)
            capped.append(_scaled(update, scales, weights))
        return capped


def _scaled(update: CheckedUpdate, scales: dict[str, float], weights: Weights) -> CheckedUpdate:
    def read(key: str) -> Tensor:
        delta = update.delta[key]
        if (scale := scales.get(key, 1.0)) < 1:
            root = math.sqrt(scale)  # the scale itself may be too small for fp32
            delta = (delta * root).mul_(root)
        if key.endswith("running_var"):
            # Even a small step can take a variance below zero, and then every output is NaN.
            delta = torch.maximum(delta, -weights[key])
        return delta

    norms = {key: norm * scales.get(key, 1.0) for key, norm in update.norms.items()}
    return replace(update, delta=LazyTensors(update.delta, read), norms=norms)


Steps = dict[type[UpdateStep], Callable[[FederationSettings], object]]  # each, and whether a job wants it

# From a site to the server, and back. An incremental step comes first, since it needs the model itself.
UP: Steps = {
    NormCap: lambda federation: federation.max_update_norm,
    Compression: lambda federation: federation.compression != "none",
}
DOWN: Steps = {BroadcastCompression: lambda federation: federation.broadcast_compression != "none"}


class Chain:
    """The steps of one way, `UP` or `DOWN`, that a job has turned on. Its methods are those of an `UpdateStep`."""

    def __init__(self, way: Steps, federation: FederationSettings, parameters: Sequence[str]) -> None:
        self.steps = [step(federation, parameters) for step, wanted in way.items() if wanted(federation)]
        self.is_incremental = any(step.is_incremental for step in self.steps)

    def resume(self, kept: Callable[[str], Weights], received: Weights) -> Weights:
        starts = (step.resume(kept(step.keeps), received) for step in self.steps if step.keeps)
        return {key: tensor for start in starts for key, tensor in start.items()}

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        keep: Weights = {}
        for step in self.steps:
            tensors, kept = step.encode(tensors)
            keep |= with_prefix(step.keeps or "", kept)
        return tensors, keep

    def encode_change(self, held: Weights, wanted: Weights) -> Increment:
        increment = self.steps[0].encode_change(held, wanted)
        for step in self.steps[1:]:
            increment = increment._replace(wire=step.encode(increment.wire)[0])
        return increment

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        for step in reversed(self.steps):
            wire = step.decode(wire, like)
        return wire

    def review(self, updates: list[CheckedUpdate], weights: Weights) -> list[CheckedUpdate]:
        for step in reversed(self.steps):
            updates = step.review(updates, weights)
        return updates
