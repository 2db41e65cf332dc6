"""Polars and NumPy release the interpreter's lock, so a large table's columns are worked on side by side."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map`, on a few threads: each holds a column's scratch memory."""
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(work, items))


def blocks(count: int, size: int) -> list[slice]:
    """Of rows, so that many passes over each stay in the processor's cache."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
