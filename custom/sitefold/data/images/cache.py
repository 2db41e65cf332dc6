"""Reading each image file once, into a file of records that all ranks map, so that it may outgrow memory."""

import hashlib
import logging
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sitefold.config.declarations import kind_of
from sitefold.config.schema import Data
from sitefold.data import cache_root, locked, rules_of
from sitefold.data.images.decoding import Decoding, Reading, Refused, Unreadable, judge
from sitefold.data.names import counted, some_of
from sitefold.data.splits import Identities, Indices, hash_names
from sitefold.errors import InputError, RunError
from sitefold.files import replacing
from sitefold.seeds import derive_seed

FORMAT = 3  # part of the file's name: raise it whenever a record would be another
_FILES_AT_ONCE, _THREADS = 256, min(os.cpu_count() or 1, 16)
_LARGE_FILE_BYTES = 10_000
_SAMPLED_BYTES = 4096
_FEWEST_PICTURES = 11  # where fewer repeat, as in made-up data, a whole class would count as copies of one
Fields = Sequence[tuple[Any, ...]]  # of a NumPy structured type
Read = Callable[[str], Sequence[Any]]  # from a path to the value of each field

log = logging.getLogger(__name__)


def read_images(
    root: Path, files: list[str], data: Data, key: object, fields: Fields, read: Read, masks: Sequence[str] = ()
) -> tuple[NDArray, Indices, list[str]]:
    """The readable images' records, their places in `files`, and notes. `read` gives a `Reading`, then `fields`."""
    decoding, is_own = Decoding.of(data), kind_of(data.name).has_own_images
    key = key, decoding, data.max_pixels, is_own
    fields = [("digest", np.int64), ("reading", np.float64, len(Reading._fields)), *fields]
    records, failed = read_once(root, files, key, fields, lambda path: (is_own and _digest(path), *read(path)), masks)
    kept = np.delete(np.arange(len(files)), list(failed))
    notes = judge(records["reading"], [files[index] for index in kept] if failed else files, decoding)
    if reasons := [f"{files[index]}: {reason}" for index, reason in sorted(failed.items())]:
        if not data.skip_unreadable:
            raise InputError(
                f"Cannot read {counted(len(reasons), 'file')} in {root}:\n  " + some_of(reasons, 20, "\n  ") + "\n"
                "Repair or remove them, or set data.skip_unreadable = true to go on without them."
            )
        notes.append(f"Skipped {counted(len(reasons), 'unreadable file')}: {some_of(reasons, 5, '; ')}.")
    return records, kept, notes


def identify_images(root: Path, files: list[str], groups: Identities | None, data: Data) -> Identities:
    """What a hold-out goes by: each file's group, or else its name, or that of the first of its exact copies."""
    if groups is not None:
        return groups
    names = hash_names(files)
    if not kind_of(data.name).has_own_images or not rules_of(data).examines_data:
        return names
    digests = read_numbers(root, files, "digests", 1, lambda path: [_digest(path)])[:, 0]
    _, first, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    return names if len(first) < _FEWEST_PICTURES else names[first[copy_of]]


def without_copies(test: Indices, train: Indices, digests: Identities, data: Data) -> tuple[Indices, list[str]]:
    """The test rows that are no exact copy of a training image, and a note on the others."""
    is_copy = np.isin(digests[test], digests[train])
    if not is_copy.any() or len(np.unique(digests)) < _FEWEST_PICTURES or not rules_of(data).examines_data:
        return test, []
    return test[~is_copy], [f"Not scored, as copies of training images: {counted(int(is_copy.sum()), 'test image')}."]


def read_numbers(root: Path, files: list[str], key: str, count: int, read: Read) -> Identities:
    """`count` numbers for each file; zeros for an unreadable one, which `read_images` will name."""
    records, failed = read_once(root, files, key, [("numbers", np.int64, (count,))], lambda path: [read(path)])
    numbers = np.zeros((len(files), count), np.int64)
    numbers[np.delete(np.arange(len(files)), list(failed))] = records["numbers"]
    return numbers


def read_once(
    root: Path, files: list[str], key: object, fields: Fields, read: Read, masks: Sequence[str] = ()
) -> tuple[NDArray, dict[int, str]]:
    """The readable files' records, and each other's reason by its index. Only new or changed files are read."""
    layout = np.dtype([("stamp", np.int64), *fields])
    path = cache_root() / "images" / f"{derive_seed(str(root.resolve()), repr((key, layout))):016x}.v{FORMAT}.records"
    stamps = stamp_files(root, files) + (31 * stamp_files(root, masks) if masks else 0)
    if np.array_equal((known := _load(path, layout))["stamp"], stamps):
        return known, {}
    failed: dict[int, str] = {}

    def record(index: int) -> bytes:
        if (place := place_of.get(stamps[index])) is not None:
            return bytes(known[place].tobytes())
        try:
            return np.array((stamps[index], *read(f"{root}/{files[index]}")), layout).tobytes()
        except Refused as reason:
            raise InputError(f"Cannot use {root / files[index]}: {reason}.") from None
        except Unreadable as reason:
            failed[index] = str(reason)
            return b""

    with locked(path, "SITEFOLD_CACHE"):
        known = _load(path, layout)  # whoever held the lock may have done the work
        place_of = {stamp: place for place, stamp in enumerate(known["stamp"].tolist())}
        new = np.flatnonzero(~np.isin(stamps, known["stamp"])).tolist()
        if len(known) and np.array_equal(known["stamp"], np.delete(stamps, new)) and not any(map(record, new)):
            return known, failed  # all that it lacks is unreadable
        if len(new) > 1000:
            log.info("Reading %s in %s. Later runs read only what has changed.", counted(len(new), "image"), root)
        _write(path, record, len(files), threaded=bool(masks) or _are_large(root, files))
        return _load(path, layout), failed


def stamp_files(root: Path, files: Sequence[str]) -> Indices:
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


def _digest(path: str) -> int:
    """A number for the file's content."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each small file costs time)
            size = os.fstat(file.fileno()).st_size
            # In these formats a change anywhere shifts all later bits, or alters a checksum at the end.
            if size > 2 * _SAMPLED_BYTES and file.read(3) in (b"\xff\xd8\xff", b"\x89PN"):
                parts = [os.pread(file.fileno(), _SAMPLED_BYTES, at) for at in (size // 2, size - _SAMPLED_BYTES)]
                digest = hashlib.sha256(b"".join([b"%d" % size, *parts]))
            else:
                file.seek(0)
                digest = hashlib.sha256(file.read())
    except OSError as error:
        raise Unreadable(error.strerror) from None
    return int.from_bytes(digest.digest()[:8], signed=True)


def _are_large(root: Path, files: list[str]) -> bool:
    """Decoders release the GIL, but a tiny file takes mostly Python, and threads would only contend for it."""
    sizes = [path.stat().st_size for file in files[:: len(files) // 20 + 1] if os.path.isfile(path := root / file)]  # noqa: PTH113
    return sum(sizes) > _LARGE_FILE_BYTES * len(sizes)


def _write(path: Path, record: Callable[[int], bytes], count: int, threaded: bool) -> None:
    try:
        with replacing(path) as scratch, scratch.open("wb") as file, ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, count, _FILES_AT_ONCE):
                indices = range(start, min(start + _FILES_AT_ONCE, count))
                file.writelines(pool.map(record, indices) if threaded else map(record, indices))
    except RunError as error:
        raise RunError(f"{error} Free some space, or set SITEFOLD_CACHE.") from error


def _load(path: Path, layout: np.dtype) -> NDArray:
    """A missing or damaged cache is an empty one."""
    with suppress(OSError, ValueError):
        # torch takes only writable arrays, and `pixels` fit in memory, as a copy-on-write map must.
        return np.asarray(np.memmap(path, layout, "c" if "pixels" in (layout.names or ()) else "r"))
    return np.empty(0, layout)
