"""Compression of updates and of the global model, with error feedback: what one round leaves out goes with a later one.

All parameters travel as one flat vector, because each tensor of a message costs about 250 bytes of framing.
Buffers travel exactly. The names of the packed arrays start with a dot, which no key of a model can.
"""

import logging
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from sitefold.algorithms.codecs import Int8, TopK
from sitefold.algorithms.sparse_codec import Sparse, deflate, inflate
from sitefold.algorithms.updates import Increment, UpdateStep, check_form, check_keys, norm
from sitefold.config.schema import FederationSettings
from sitefold.errors import BadUpdate, StateError
from sitefold.protocol.lazy_tensors import LazyTensors
from sitefold.tensors import Weights, delta_type, model_hash, raw_bytes, under_prefix, with_prefix

log = logging.getLogger(__name__)
_HASHES = ".hashes"  # a row for the model that a change starts from, if it is one, and a last for the model meant
_EARLIER = ".before/"  # the prefix of the changes that lead up to this one
_BUFFERS = ".buffers"


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    """Make new tensors where the weights are, though a user's script has set another default device."""
    with torch.device("cpu"):
        yield


@dataclass(frozen=True)
class _Packing:
    """Puts a model's tensors through one of the codecs. `sparse` also deflates all buffers into one array."""

    kind: str
    amount: float  # the fraction of the entries for `topk`, and the bits for each for `sparse`
    parameters: Sequence[str]

    @_on_the_cpu()
    def pack(self, tensors: Weights) -> tuple[Weights, Weights]:
        """The arrays that travel, and by how much they fall short of each parameter."""
        spans = _spans(self.parameters, lambda key: tensors[key].numel())
        codec = self._codec(tensors)
        packed = codec.pack([tensors[key] for key in spans])
        buffers = {key: tensor for key, tensor in tensors.items() if key not in spans}
        if buffers and self.kind == "sparse":
            buffers = {_BUFFERS: deflate([b"".join(raw_bytes(buffers[key]) for key in sorted(buffers))], zlib.Z_RLE)}
        read = codec.open(packed)
        left = {key: tensors[key] - read(*span).view(tensors[key].shape) for key, span in spans.items()}
        return packed | buffers, left

    def unpack(self, wire: Mapping[str, Tensor], like: Weights) -> LazyTensors:
        """Tensors of the shapes and types of `like`, which are expanded one at a time as they are read."""
        spans, codec = _spans(self.parameters, lambda key: like[key].numel()), self._codec(like)
        like = {key: _form(tensor, tensor.dtype) for key, tensor in like.items()}
        others = {key: tensor for key, tensor in like.items() if key not in spans}
        is_bundled = bool(others) and self.kind == "sparse"
        check_keys(wire.keys(), [*codec.KEYS, *([_BUFFERS] if is_bundled else others)])
        read, buffers = codec.open(wire), _unbundled(wire, others) if is_bundled else wire

        @_on_the_cpu()
        def expand(key: str) -> Tensor:
            return read(*spans[key]).view(like[key].shape).to(like[key].dtype) if key in spans else buffers[key]

        return LazyTensors(like, expand)

    def _codec(self, like: Weights) -> Int8 | TopK | Sparse:
        if self.kind == "sparse":
            return Sparse([like[key].shape for key in sorted(self.parameters)], self.amount)
        size = sum(like[key].numel() for key in self.parameters)
        return Int8(size) if self.kind == "int8" else TopK(size, self.amount)


def _spans(keys: Iterable[str], length: Callable[[str], int]) -> dict[str, tuple[int, int]]:
    """Where each tensor lies in a flat vector. Sorted, so that site and server need not agree on an order."""
    keys = sorted(keys)
    return dict(zip(keys, pairwise(accumulate(map(length, keys), initial=0)), strict=True))


def _unbundled(wire: Mapping[str, Tensor], like: Weights) -> LazyTensors:
    size, spans = sum(one.nbytes for one in like.values()), _spans(like, lambda key: like[key].nbytes)
    if len(data := inflate(wire, _BUFFERS, size)) != size:
        raise BadUpdate("its buffers are for a model of another size")

    def read(key: str) -> Tensor:
        tensor = torch.empty(like[key].shape, dtype=like[key].dtype)
        _bytes_of(tensor).numpy()[:] = data[slice(*spans[key])]
        return tensor

    return LazyTensors(like, read)


def _form(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Its shape alone, so that an update does not keep a model in memory."""
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


class Compression(UpdateStep):
    """Compresses a site's update as `federation.compression` says, and keeps the residual for its next round."""

    keeps = "residual/"

    def __init__(self, federation: FederationSettings, parameters: Sequence[str]) -> None:
        super().__init__(federation, parameters)
        is_sparse = federation.compression == "sparse"
        amount = federation.sparse_bits if is_sparse else federation.topk_fraction
        self._packing = _Packing(federation.compression, amount, parameters)
        self._lookahead = federation.sparse_lookahead if is_sparse else 1.0
        # In norms of the model. One that began at zero holds at first only the little that `sparse` has sent.
        self._largest_residual = 100 if is_sparse else 1
        self._set_aside: Weights = {}  # the part of the residual that training did not start from

    def resume(self, kept: Weights, received: Weights) -> Weights:
        """Start from the global weights plus the residual, so that the site does not learn that part twice.

        Under `sparse` it starts from only a part of it. The whole would keep the sites' models far apart.
        """
        model_norm = math.hypot(*(norm(received[key]) for key in kept))
        if not math.hypot(*map(norm, kept.values())) <= self._largest_residual * model_norm:
            # Every later round would start from that wreck, since a refused update does not replace it.
            log.warning("Training diverged in this site's last round, so what compression left unsent is dropped.")
            return {}
        if self._lookahead == 1:
            return {key: left + received[key] for key, left in kept.items()}
        self._set_aside = {key: left * (1 - self._lookahead) for key, left in kept.items()}
        return {key: (left * self._lookahead).add_(received[key]) for key, left in kept.items()}

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        set_aside, self._set_aside = self._set_aside, {}
        return self._packing.pack(tensors | {key: left.add_(tensors[key]) for key, left in set_aside.items()})

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        return self._packing.unpack(wire, {key: _form(one, delta_type(one)) for key, one in like.items()})


class BroadcastCompression(UpdateStep):
    """Sends the global model as a compressed change from the one before. Hashes show that both ends have the same."""

    is_incremental = True

    def __init__(self, federation: FederationSettings, parameters: Sequence[str]) -> None:
        super().__init__(federation, parameters)
        kind = federation.broadcast_compression
        amount = federation.sparse_broadcast_bits if kind == "sparse" else federation.broadcast_fraction
        self._packing, self._trainable = _Packing(kind, amount, parameters), set(parameters)

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        """The whole model, for a site that holds no earlier one."""
        return tensors | {_HASHES: _hashes(tensors)}, {}

    def encode_change(self, held: Weights, wanted: Weights) -> Increment:
        """Parameters go as their compressed change, and buffers as the bits that flip: a constant one is all zeros."""
        if wanted is held:
            return Increment({_HASHES: _hashes(held).repeat(2, 1)}, held, {})
        wire, unsent = self._packing.pack(
            {key: one - held[key] if key in self._trainable else _xor(one, held[key]) for key, one in wanted.items()}
        )
        weights = self._apply(held, wire)
        return Increment(wire | {_HASHES: _hashes(held, weights)}, weights, unsent)

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        """Rebuild the global model, from a whole one or from changes. The site may have applied some already."""
        try:
            return self._rebuild(wire, like)
        except BadUpdate as error:
            raise StateError(f"The server's change of the global model cannot be read: {error}.") from None

    @_on_the_cpu()
    def _rebuild(self, wire: Mapping[str, Tensor], held: Weights) -> Weights:
        earlier = under_prefix(_EARLIER, wire)
        own = {key: wire[key] for key in wire if not key.startswith(_EARLIER)}
        hashes = own.pop(_HASHES, torch.empty(0))
        check_form(_HASHES, hashes, (1 if hashes.numel() == 32 else 2, 32), torch.uint8)
        *start, end = hashes
        if start:
            if (now := _hashes(held)[0]).equal(end):
                return held
            if not now.equal(start[0]):
                if not earlier:
                    raise StateError("This site has lost the last global model. The next round or --resume brings it.")
                held = self._rebuild(earlier, held)
        model = self._apply(held, own) if start else own
        if not _hashes(model)[0].equal(end):
            raise StateError(
                "The global model has another hash here than at the server. A filter on the tasks' data cannot go "
                "with federation.broadcast_compression: remove one of them."
            )
        return model

    def _apply(self, held: Weights, change: Mapping[str, Tensor]) -> Weights:
        found = self._packing.unpack(change, held)
        return {key: one + found[key] if key in self._trainable else _xor(one, found[key]) for key, one in held.items()}


def in_one_message(changes: Sequence[Weights]) -> Weights:
    """Several rounds' changes of the global model, oldest first, for a site that has missed some."""
    message: Weights = {}
    for change in changes:
        message = with_prefix(_EARLIER, message) | change
    return message


def _xor(one: Tensor, other: Tensor) -> Tensor:
    check_form("a buffer", other, one.shape, one.dtype)
    flipped = one.clone(memory_format=torch.contiguous_format)
    _bytes_of(flipped).bitwise_xor_(_bytes_of(other))
    return flipped


def _hashes(*models: Mapping[str, Tensor]) -> Tensor:
    return torch.tensor([list(bytes.fromhex(model_hash(model))) for model in models], dtype=torch.uint8)
