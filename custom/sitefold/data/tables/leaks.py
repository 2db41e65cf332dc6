"""Whether one feature alone all but gives the target away. Only the user knows if that is a leak."""

import numpy as np
from numpy.typing import NDArray

from sitefold.data.splits import Indices
from sitefold.data.tables.columns import Column

MOST_ROWS = 5000  # that are worth looking at
_FEWEST_ROWS = 10  # under which a pattern may be chance


def foretells(column: Column, rows: Indices, targets: list[Indices]) -> bool:
    """`rows` are in no telling order, with one for each patient. `targets` are theirs, from `ranks_of`."""
    if column.kind == "text" and 2 * len(column.levels) >= len(column.values):
        return False
    order = np.argsort(column.values[rows], kind="stable")
    return any(_is_foretold(target[order]) for target in targets)


def ranks_of(labels: NDArray) -> list[Indices]:
    return [np.unique(target, return_inverse=True)[1] for target in labels.reshape(len(labels), -1).T]


def _is_foretold(target: Indices) -> bool:
    """In the order of a feature that gives it away, missing values last, neighbours have all but the same target."""
    counts = np.bincount(target)
    if len(target) - counts.max() < _FEWEST_ROWS:
        return False
    if len(counts) * 5 > len(target) or len(counts) > 20:  # a measurement
        return bool(np.mean(np.diff(target) ** 2.0) < 0.03 * 2 * target.var())
    by_chance = len(target) * (1 - np.sum((counts / len(target)) ** 2))
    return bool(np.count_nonzero(np.diff(target)) - (len(counts) - 1) < 0.1 * by_chance)
