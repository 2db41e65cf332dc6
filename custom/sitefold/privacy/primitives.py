"""A site's records of what it has given away. They only grow, and any number of its jobs may add to one at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sitefold.data.directories import locked
from sitefold.errors import InputError, RunError, StateError
from sitefold.files import PRIVATE, read_json, timestamp, write_json

FORMAT = 1


def read_entries(file: Path) -> list[dict[str, Any]]:
    try:
        entries = read_json(file, FORMAT).get("entries") if file.exists() else []
    except InputError as error:
        raise StateError(f"{error}. It records what this site has given away: restore it.") from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise StateError(f"{file} is damaged. It records what this site has given away: restore it.")
    return entries


@contextmanager
def adding_to(file: Path) -> Iterator[tuple[list[dict[str, Any]], list[dict[str, Any]]]]:
    """The entries so far, and a list for new ones. Those are on disk when the block ends, or it raises."""
    with locked(file, "require.ledger"):
        entries, new = read_entries(file), list[dict[str, Any]]()
        yield entries, new
        if new:
            try:
                write_json(file, {"format": FORMAT, "entries": entries + [{"time": timestamp()} | one for one in new]})
                file.chmod(PRIVATE)
                _flush_folder(file.parent)
            except (RunError, OSError) as error:
                raise StateError(str(error)) from None


def _flush_folder(folder: Path) -> None:
    """Or a loss of power could bring the file before it back."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
