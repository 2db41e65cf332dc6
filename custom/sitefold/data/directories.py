"""Where data sets and caches lie, and the lock that lets many processes share them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from sitefold.errors import InputError


def offline() -> bool:
    return os.environ.get("SITEFOLD_OFFLINE", "").lower() not in ("", "0", "false", "no")


def data_root() -> Path:
    return Path(os.environ.get("SITEFOLD_DATA") or user_cache_path("sitefold") / "data").expanduser()


def cache_root() -> Path:
    return Path(os.environ.get("SITEFOLD_CACHE") or user_cache_path("sitefold")).expanduser()


@contextmanager
def locked(path: Path, variable: str) -> Iterator[None]:
    """Hold the lock beside `path`, whose folder the environment `variable` can move. A killed holder frees it."""
    from filelock import FileLock  # it imports asyncio, which a warm start never needs

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path.with_name(f".{path.name}.lock")).acquire()
    except OSError as error:
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror or error}. Set {variable} to a folder that you can write."
        ) from None
    with held:
        yield
