"""Giving freed memory back. glibc keeps what lies between other blocks, which can be as much as a whole model."""

import ctypes

WORTH_RELEASING = 64 * 2**20  # bytes


def release_freed() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
