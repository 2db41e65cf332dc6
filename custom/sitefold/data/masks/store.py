"""Images and masks at the model's size, decoded once into a file that all ranks map, so it may outgrow memory."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sitefold.data.directories import cache_root, locked
from sitefold.data.images import cache
from sitefold.data.images.decoding import Unreadable
from sitefold.data.images.pictures import open_picture
from sitefold.data.images.recipe import Recipe
from sitefold.data.masks.mask_files import count_values, read_mask, stretched
from sitefold.data.preprocessing import preprocessing_of
from sitefold.files import replacing
from sitefold.seeds import derive_seed
from sitefold.settings.schema import Data

FORMAT = 2  # part of the file's name: raise it whenever a record would be another
_PAIRS_AT_ONCE, _THREADS = 64, min(os.cpu_count() or 1, 8)


def read_records(root: Path, images: list[str], masks: list[str], data: Data) -> tuple[NDArray, dict[int, str]]:
    """A record for each pair that can be used, in order; and for each other, by its index, the reason."""
    recipe = Recipe.of(data)
    layout = _layout(recipe.size)
    rules = repr((recipe.decoding, preprocessing_of(data).version, cache.FORMAT))
    name = derive_seed(str(root.resolve()), recipe.size, data.max_pixels, rules)
    path = cache_root() / "masks" / f"{name:016x}.v{FORMAT}.records"
    stamps = cache.stamp_files(root, images) * 31 + cache.stamp_files(root, masks)
    if np.array_equal((known := _load(path, layout))["stamp"], stamps):
        return known, {}
    with locked(path, "SITEFOLD_CACHE"):
        known = _load(path, layout)  # whoever held the lock may have done the work
        place_of = {stamp: place for place, stamp in enumerate(known["stamp"].tolist())}
        faults: dict[int, str] = {}
        if np.array_equal(known["stamp"], stamps):
            return known, faults

        def record(index: int) -> bytes:
            if (place := place_of.get(stamps[index])) is not None:
                return bytes(known[place].tobytes())
            try:
                return np.array((stamps[index], *_read_pair(root, images[index], masks[index], data)), layout).tobytes()
            except Unreadable as reason:
                faults[index] = str(reason)
                return b""

        with replacing(path) as scratch, scratch.open("wb") as file, ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(stamps), _PAIRS_AT_ONCE):
                file.writelines(pool.map(record, range(start, min(start + _PAIRS_AT_ONCE, len(stamps)))))
        return _load(path, layout), dict(sorted(faults.items()))


def _layout(side: int) -> np.dtype:
    by_value = [("counts", np.int64, 256), ("inner", np.int64, 256), ("colours", np.int32, 256)]
    pictures = [("pixels", np.uint8, (side, side, 3)), ("mask", np.uint8, (side, side))]
    return np.dtype([("stamp", np.int64), ("lossy", np.bool_), *by_value, *pictures])


def _load(path: Path, layout: np.dtype) -> NDArray:
    """A missing or damaged file is an empty one."""
    with suppress(OSError, ValueError):
        return np.asarray(np.memmap(path, layout, "r"))
    return np.empty(0, layout)


def _read_pair(root: Path, image: str, mask: str, data: Data) -> tuple[object, ...]:
    picture, side = open_picture(f"{root}/{image}", data), Recipe.of(data).size
    try:
        values, colours, lossy = read_mask(root / mask, data)
    except Unreadable as reason:
        raise Unreadable(f"{mask}: {reason}") from None
    height, width = values.shape
    if picture.size != (width, height):
        raise Unreadable(f"{mask}: it is {width} × {height}, and {image} is {picture.width} × {picture.height}")
    small = np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.NEAREST))
    return lossy, *count_values(values, preprocessing_of(data).version), colours, stretched(picture, side), small
