"""Decoding each file once. The cache holds a readable file's stamp, its `Reading` and, if small, its pixels."""

import logging
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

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

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoded:
    pixels: Tensor | None  # uint8 NHWC of the readable files, in order
    unreadable: dict[int, str]  # a file's index, to the reason
    notes: list[str]


def decode_once(
    root: Path, files: list[str], keep: Recipe | None, max_pixels: int, selection: str, decoding: Decoding = _NO_SETTING
) -> Decoded:
    """Read the files that are new or changed. With `keep`, keep their pixels; `selection` tells samples apart."""
    shape, decoding = ((keep.size, keep.size, keep.channels), keep.decoding) if keep else ((0,), decoding)
    name = derive_seed(str(root.resolve()), str(shape), max_pixels, selection, repr(decoding))
    path = cache_root() / "images" / f"{name:016x}.v{FORMAT}.safetensors"
    stamps = stamp_files(root, files)
    known, held = _load(path, shape)
    unreadable: dict[int, str] = {}
    if not np.array_equal(known, stamps):
        with locked(path, "SITEFOLD_CACHE"):
            known, held = _load(path, shape)  # whoever held the lock may have done the work
            new = np.flatnonzero(~np.isin(stamps, known))
            fresh = _room_for(len(new), shape)
            failed = _read_files(root, [files[index] for index in new], fresh, keep, decoding, max_pixels)
            unreadable = {int(new[place]): reason for place, reason in sorted(failed.items())}
            readable = np.delete(stamps, list(unreadable))
            if not np.array_equal(known, readable):
                place_of = {stamp: place for place, stamp in enumerate([*known.tolist(), *stamps[new].tolist()])}
                places = torch.tensor([place_of[stamp] for stamp in readable.tolist()], dtype=torch.int64)
                both = {key: torch.cat([held[key], fresh[key]]) for key in fresh} if len(known) else fresh
                _save(path, readable, {key: tensor[places] for key, tensor in both.items()})
                _, held = _load(path, shape)
    names = [file for index, file in enumerate(files) if index not in unreadable] if unreadable else files
    return Decoded(held["pixels"] if keep else None, unreadable, judge(held["readings"].numpy(), names, decoding))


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


def _read_files(
    root: Path, files: list[str], room: dict[str, Tensor], keep: Recipe | None, decoding: Decoding, max_pixels: int
) -> dict[int, str]:
    from sitefold.data.images.pictures import check_picture, read_picture  # a warm start needs no Pillow

    failed: dict[int, str] = {}
    pixels, readings = room["pixels"], room["readings"].numpy()

    def read_from(start: int) -> None:
        for place, file in enumerate(files[start : start + _FILES_A_TASK], start):
            try:
                if keep:
                    pixels[place], readings[place] = read_picture(f"{root}/{file}", keep, max_pixels)
                else:
                    readings[place] = check_picture(f"{root}/{file}", decoding, max_pixels)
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


def _room_for(count: int, shape: tuple[int, ...]) -> dict[str, Tensor]:
    readings = torch.empty(count, len(Reading._fields), dtype=torch.float64)
    return {"pixels": torch.empty(count, *shape, dtype=torch.uint8), "readings": readings}


def _load(path: Path, shape: tuple[int, ...]) -> tuple[Indices, dict[str, Tensor]]:
    """The stamps, and the memory-mapped rest. A missing or damaged cache is an empty one."""
    try:
        with safe_open(path, "pt") as cache:
            return cache.get_tensor("stamps").numpy(), {key: cache.get_tensor(key) for key in ("pixels", "readings")}
    except (OSError, SafetensorError):
        return np.empty(0, np.int64), _room_for(0, shape)


def _save(path: Path, stamps: Indices, tensors: dict[str, Tensor]) -> None:
    try:
        with replacing(path) as scratch:
            save_file({"stamps": torch.from_numpy(stamps), **tensors}, scratch)
    except (RunError, SafetensorError) as error:
        raise RunError(
            f"Cannot write the image cache {path}: {error.__cause__ or error}. Free some space, or set SITEFOLD_CACHE."
        ) from error
