"""Tensors as NVFlare carries them: arrays under the model's own key names, the large ones in slices.

NVFlare serialises an array in one piece, several copies at a time, so slices are what keeps memory low.
"""

import ast
import math
import sys
import threading
from collections.abc import Mapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from sitefold.errors import BadUpdate
from sitefold.protocol.messages import LazyTensors

if TYPE_CHECKING:
    from torch import Tensor

FIELDS = "sitefold"  # the key of an Instruction or a Reply in an FLModel's meta
SHAPES = "sitefold_shapes"  # the key there of the sliced tensors' shapes
LARGE = "sitefold_large"  # the key there that asks for an upload which the server can spool to disk
LARGE_BYTES = 16 * 2**20
_SLICE_BYTES = 4 * 2**20
_SLICE_MARK = "#slice"


def to_slices(arrays: Mapping[str, np.ndarray], as_torch: bool = False) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """Cut the large arrays into views. Returns all the pieces, and the shapes of the arrays that were cut."""
    slices, shapes = {}, {}
    for key, array in arrays.items():
        if array.nbytes <= _SLICE_BYTES:
            slices[key] = array
        else:
            shapes[key] = list(array.shape)
            pieces = np.array_split(array.reshape(-1), math.ceil(array.nbytes / _SLICE_BYTES))
            slices |= {f"{key}{_SLICE_MARK}{number}": piece for number, piece in enumerate(pieces)}
    if as_torch and slices:
        import torch

        return {name: torch.from_numpy(piece) for name, piece in slices.items()}, shapes
    return slices, shapes


def _group(slices: Mapping[str, Any]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in sorted(slices, key=lambda name: (len(name), name)):
        groups.setdefault(name.partition(_SLICE_MARK)[0], []).append(name)
    return groups


def from_slices(slices: dict[str, np.ndarray], shapes: Mapping[str, list[int]]) -> dict[str, np.ndarray]:
    """Put the arrays together again, emptying `slices` on the way."""
    return {
        key: np.concatenate([slices.pop(name) for name in names]).reshape(shapes[key])
        if key in shapes
        else slices.pop(key)
        for key, names in _group(slices).items()
    }


def received_tensors(slices: Any, shapes: Any) -> LazyTensors:
    """A site's tensors at the server, each put together when it is asked for. Slices may lie on disk."""
    import torch

    if not (isinstance(slices, Mapping) and isinstance(shapes, dict) and all(isinstance(k, str) for k in slices)):
        raise BadUpdate("it holds no named tensors")
    groups = _group(slices)

    def read(name: str) -> "Tensor":
        piece = slices[name]
        if isinstance(piece, np.ndarray):
            return torch.from_numpy(piece)
        return piece if isinstance(piece, torch.Tensor) else piece.materialize()

    def put_together(key: str) -> "Tensor":
        try:
            if groups[key] == [key]:
                return read(key)
            return torch.cat([read(name) for name in groups[key]]).reshape(shapes[key])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            raise BadUpdate(f"{key} is not a whole tensor") from None

    return LazyTensors(groups, put_together)


def serialised_size(slices: Mapping[str, Any], meta: Mapping[str, Any]) -> int:
    """The bytes of a message as NVFlare encodes it, without its routing headers and TLS."""
    import msgpack
    from nvflare.app_common.np.np_downloader import ArrayDownloadable
    from safetensors import safe_open

    size = len(msgpack.packb(dict(meta), default=str))
    for name, piece in slices.items():
        if hasattr(piece, "file_path"):  # spooled to disk: its header says enough
            with safe_open(piece.file_path, "np") as file:
                stored = file.get_slice(piece.key)
                bits = int("".join(filter(str.isdigit, stored.get_dtype()))[:2] or 8)
                piece = np.broadcast_to(np.zeros((), f"u{min(bits, 64) // 8}"), stored.get_shape())
        elif not isinstance(piece, np.ndarray):
            piece = piece.numpy()
        # The framing does not depend on the length, so an empty array measures it.
        size += piece.nbytes + len(ArrayDownloadable({name: np.empty(0, piece.dtype)}, 1).produce_item(0))
    return size


def register_tensor_transport() -> None:
    """NVFlare spools only torch tensors to disk. Its code for them imports torch, so small models do without."""
    from nvflare.app_opt.pt.decomposers import TensorDecomposer
    from nvflare.fuel.utils import fobs

    fobs.register(TensorDecomposer)


@cache
def parse_on_one_thread_at_a_time() -> None:
    """Work round a fault of early Python 3.11 and 3.12 that would end a run at random.

    Two threads that parse at once can raise "AST constructor recursion depth mismatch". NumPy parses each array's
    header, and NVFlare receives arrays on several threads.
    """
    if sys.version_info >= (3, 13):
        return
    parse, lock = ast.parse, threading.RLock()

    @wraps(parse)
    def locked_parse(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return parse(*args, **kwargs)

    ast.parse = locked_parse
