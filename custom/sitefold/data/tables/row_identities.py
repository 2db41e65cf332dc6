"""What tells a row from all others, in any order of rows and columns, in any format. Stored runs rely on it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sitefold.data.identities import Identities, of_names
from sitefold.data.names import column_key
from sitefold.data.sample_seeds import sample_bits
from sitefold.data.tables.columns import Column
from sitefold.data.tables.threads import side_by_side


def of_rows(columns: Iterable[Column], count: int) -> Identities:
    """Copies are numbered, or data with few distinct rows would lose whole patterns to the hold-out."""
    sums = of_cells(columns, count).view(np.uint64)
    order = np.argsort(sums, kind="stable")
    copy = np.arange(count) - np.searchsorted(sums[order], sums[order])
    sums[order] += sample_bits(0, copy)
    return sums.view(np.int64)


def of_cells(columns: Iterable[Column], count: int) -> Identities:
    """Equal for rows that are equal in these columns."""
    sums = np.zeros(count, np.uint64)
    alike = (column for column in columns if column.kind != "dates")  # each format writes dates in its own way
    for bits in side_by_side(_bits, alike):
        sums += bits
    return sums.view(np.int64)


def _bits(column: Column) -> NDArray[np.uint64]:
    return sample_bits(int(of_names([column_key(column.name)])[0]), _cells(column)) * ~column.missing()


def _cells(column: Column) -> Identities:
    if column.kind != "numbers":
        return np.append(of_names(column.levels), 0)[column.values]
    with np.errstate(over="ignore"):  # in single precision, since formats keep more or fewer digits; -0 becomes 0
        return (column.values.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
