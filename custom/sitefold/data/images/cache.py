"""Reading each file once. The cache holds a readable file's stamp, and what was read from it."""

import logging
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sitefold.data.directories import cache_root, locked
from sitefold.data.images.decoding import Decoding, Refused, Unreadable
from sitefold.data.images.intensity import Reading, judge
from sitefold.data.images.recipe import Recipe
from sitefold.data.names import counted
from sitefold.data.splits import Indices
from sitefold.errors import InputError, RunError
from sitefold.files import replacing
from sitefold.seeds import derive_seed

FORMAT = 2  # part of the file's name: raise it whenever decoding would give other pixels
_FILES_A_TASK = 256
_LARGE_FILE_BYTES = 10_000
_NO_SETTING = Decoding()
Fields = dict[str, Tensor]  # each with a row for each file
Read = Callable[[str], Sequence[Any]]  # from a path to its row of each field

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoded:
    pixels: Tensor | None  # uint8 NHWC of the readable files, in order
    unreadable: dict[int, str]  # a file's index, to the reason
    notes: list[str]


def decode_once(
    root: Path, files: list[str], keep: Recipe | None, max_pixels: int, selection: str, decoding: Decoding = _NO_SETTING
) -> Decoded:
    """Check and judge the files. With `keep`, keep their pixels; `selection` tells samples apart."""
    shape, decoding = ((keep.size, keep.size, keep.channels), keep.decoding) if keep else ((0,), decoding)

    def read(path: str) -> Sequence[Any]:
        from sitefold.data.images.pictures import check_picture, read_picture  # a warm start needs no Pillow

        return read_picture(path, keep, max_pixels) if keep else ((), check_picture(path, decoding, max_pixels))

    readings = torch.empty(0, len(Reading._fields), dtype=torch.float64)
    empty = {"pixels": torch.empty(0, *shape, dtype=torch.uint8), "readings": readings}
    key = repr((shape, keep and keep.crop, max_pixels, selection, decoding))
    held, unreadable = read_once(root, files, key, empty, read)
    names = [file for index, file in enumerate(files) if index not in unreadable] if unreadable else files
    return Decoded(held["pixels"] if keep else None, unreadable, judge(held["readings"].numpy(), names, decoding))


def read_once(root: Path, files: list[str], key: str, empty: Fields, read: Read) -> tuple[Fields, dict[int, str]]:
    """The readable files' fields, of which only new or changed ones are read; and each other's reason, by its index."""
    path = cache_root() / "images" / f"{derive_seed(str(root.resolve()), key):016x}.v{FORMAT}.safetensors"
    stamps = stamp_files(root, files)
    known, held = _load(path, empty)
    if np.array_equal(known, stamps):
        return held, {}
    with locked(path, "SITEFOLD_CACHE"):
        known, held = _load(path, empty)  # whoever held the lock may have done the work
        new = np.flatnonzero(~np.isin(stamps, known))
        fresh = {name: tensor.new_empty(len(new), *tensor.shape[1:]) for name, tensor in empty.items()}
        failed = _read_files(root, [files[index] for index in new], fresh, read)
        unreadable = {int(new[place]): reason for place, reason in sorted(failed.items())}
        readable = np.delete(stamps, list(unreadable))
        if not np.array_equal(known, readable):
            place_of = {stamp: place for place, stamp in enumerate([*known.tolist(), *stamps[new].tolist()])}
            places = torch.tensor([place_of[stamp] for stamp in readable.tolist()], dtype=torch.int64)
            both = {name: torch.cat([held[name], fresh[name]]) for name in fresh} if len(known) else fresh
            _save(path, readable, {name: tensor[places] for name, tensor in both.items()})
            _, held = _load(path, empty)
    return held, unreadable


def stamp_files(root: Path, files: list[str]) -> Indices:
    """A number for each file that changes when it does. The change time shows even an edit that keeps the date."""

    def stamp(file: str) -> int:
        name = zlib.crc32(file.encode("utf-8", "surrogatepass"))
        try:
            status = os.stat(file, dir_fd=folder)
        except OSError:
            return name
        return hash((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))  # of ints: never salted

    folder = os.open(root, os.O_RDONLY)
    try:
        return np.fromiter(map(stamp, files), np.int64, len(files))
    finally:
        os.close(folder)


def _read_files(root: Path, files: list[str], room: Fields, read: Read) -> dict[int, str]:
    failed: dict[int, str] = {}
    arrays = [tensor.numpy() for tensor in room.values()]

    def read_from(start: int) -> None:
        for place, file in enumerate(files[start : start + _FILES_A_TASK], start):
            try:
                for array, row in zip(arrays, read(f"{root}/{file}"), strict=True):
                    array[place] = np.asarray(row)
            except Refused as reason:
                raise InputError(f"Cannot use {root / file}: {reason}.") from None
            except Unreadable as reason:
                failed[place] = str(reason)

    if len(files) > 1000:
        log.info("Reading %s in %s. Later runs read only what has changed.", counted(len(files), "image"), root)
    pool = ThreadPoolExecutor(_useful_threads(root, files))
    try:
        list(pool.map(read_from, range(0, len(files), _FILES_A_TASK)))
    finally:
        pool.shutdown(cancel_futures=True)
    return failed


def _useful_threads(root: Path, files: list[str]) -> int:
    """Decoders release the GIL, but a tiny file takes mostly Python, and threads would only contend for it."""
    sizes = [path.stat().st_size for file in files[:: len(files) // 20 + 1] if os.path.isfile(path := root / file)]  # noqa: PTH113
    return min(os.cpu_count() or 1, 16) if sizes and np.mean(sizes) > _LARGE_FILE_BYTES else 1


def _load(path: Path, empty: Fields) -> tuple[Indices, Fields]:
    """The stamps, and the memory-mapped rest. A missing or damaged cache is an empty one."""
    try:
        with safe_open(path, "pt") as cache:
            return cache.get_tensor("stamps").numpy(), {key: cache.get_tensor(key) for key in empty}
    except (OSError, SafetensorError):
        return np.empty(0, np.int64), empty


def _save(path: Path, stamps: Indices, tensors: Fields) -> None:
    try:
        with replacing(path) as scratch:
            save_file({"stamps": torch.from_numpy(stamps), **tensors}, scratch)
    except (RunError, SafetensorError) as error:
        raise RunError(
            f"Cannot write the image cache {path}: {error.__cause__ or error}. Free some space, or set SITEFOLD_CACHE."
        ) from error
