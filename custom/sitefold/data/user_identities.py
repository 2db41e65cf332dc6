"""The best identity that a user's `Dataset` offers for its samples: their names, their inputs, or their numbers."""

import logging
import os
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from sitefold.data.identities import Identities, of_contents, of_names
from sitefold.data.names import counted
from sitefold.data.wrapped import Contents, read_inputs

_NAME_LISTS = ("ids", "samples", "files", "filenames", "paths", "image_paths")  # `samples` is torchvision's
_SAMPLES_READ_TWICE = 64
_MANY_SAMPLES = 10_000

log = logging.getLogger(__name__)


def identify_samples(contents: Contents, path: str | None, notes: list[str]) -> Identities:
    """Where only the samples' numbers are left to go by, this says so in `notes`."""
    if (names := _names(contents.dataset, path)) is not None:
        return of_names(names)
    count = len(contents.dataset)
    spots = np.linspace(0, count - 1, _SAMPLES_READ_TWICE).astype(np.int64).tolist()
    if all(once == again for once, again in zip(_inputs(contents, spots), _inputs(contents, spots), strict=True)):
        if count > _MANY_SAMPLES:
            log.info("Reading %s for the hold-out. A list `ids` on the data set spares this.", counted(count, "sample"))
        return of_contents(_inputs(contents, list(range(count))))
    notes.append(
        "A sample differs each time it is read, so the hold-out goes by its number, and changes if samples are "
        "inserted or removed. Give the data set a list `ids` with a name for each sample."
    )
    return of_names(map(str, range(count)))


def _inputs(contents: Contents, rows: list[int]) -> Iterator[bytes]:
    """Without the labels, which a correction or a new class would change."""
    for inputs in read_inputs(contents.dataset, contents.collate, rows):
        tensors = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in inputs)  # NumPy has none
        yield b"".join(tensor.numpy(force=True).tobytes() for tensor in tensors)


def _names(dataset: Any, path: str | None) -> list[str] | None:
    if type(dataset) is Subset:
        names = _names(dataset.dataset, path)
        return names and [names[int(index)] for index in dataset.indices]
    if type(dataset) is ConcatDataset:
        parts = [_names(part, path) for part in dataset.datasets]
        return None if None in parts else [name for part in parts for name in part or []]
    roots = [root for root in (path, getattr(dataset, "root", None)) if isinstance(root, str | os.PathLike)]
    prefixes = [f"{os.fspath(root).rstrip('/')}/" for root in roots]
    for attribute in _NAME_LISTS:
        entries: Any = getattr(dataset, attribute, None)
        entries = entries.tolist() if getattr(entries, "ndim", None) == 1 else entries
        if not isinstance(entries, list | tuple | range) or len(entries) != len(dataset):
            continue
        entries = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
        kinds = (str, os.PathLike, Integral) if attribute == "ids" else (str, os.PathLike)
        if all(isinstance(entry, kinds) for entry in entries):
            names = [_portable(str(entry), prefixes) for entry in entries]
            if len(set(names)) == len(names):
                return names
    return None


def _portable(name: str, prefixes: list[str]) -> str:
    """Without the part of a path that changes when the data moves."""
    for prefix in prefixes:
        if name.startswith(prefix):
            return name.removeprefix(prefix)
    return "/".join(name.split("/")[-2:]) if name.startswith("/") else name
