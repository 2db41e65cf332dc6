"""Polars and NumPy release the interpreter's lock, so a large table's columns are worked on side by side."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on a few threads: each holds a column's scratch memory."""
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        yield from pool.map(work, items)
