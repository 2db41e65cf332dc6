"""Where Python's collector and glibc's allocator, left alone, would cost time or memory."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

WORTH_RELEASING = 64 * 2**20  # bytes
_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}


def release_freed() -> None:
    """glibc keeps what lies between other blocks, which can be as much as a whole model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reread_malloc_variables() -> None:
    """glibc reads them only as a program starts."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for name, option in _MALLOPT.items():
            if (size := os.environ.get(name, "")).isdecimal():
                mallopt(option, int(size))


@contextmanager
def lasting_imports() -> Iterator[None]:
    """torch's import makes many objects that all live on, and the collector would walk them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
