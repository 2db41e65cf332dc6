"""What tells a row from all others, in any order of rows and columns, in any format. Stored runs rely on it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sitefold.data.identities import Identities, of_names
from sitefold.data.names import column_key
from sitefold.data.sample_seeds import sample_bits
from sitefold.data.tables.columns import Column
from sitefold.data.tables.threads import blocks, side_by_side


def of_rows(columns: Iterable[Column], count: int) -> Identities:
    """Copies are numbered, or data with few distinct rows would lose whole patterns to the hold-out."""
    sums = of_cells(columns, count).view(np.uint64)
    order = np.argsort(sums, kind="stable")
    copy = np.arange(count) - np.searchsorted(sums[order], sums[order])
    sums[order] += sample_bits(0, copy)
    return sums.view(np.int64)


def of_cells(columns: Iterable[Column], count: int) -> Identities:
    """Equal for rows that are equal in these columns."""
    # Each format writes dates in its own way.
    keyed = [(one, int(of_names([column_key(one.name)])[0])) for one in columns if one.kind != "dates"]
    by_level = {one: np.append(sample_bits(key, of_names(one.levels)), np.uint64(0)) for one, key in keyed}

    def sums(rows: slice) -> NDArray[np.uint64]:
        total = np.zeros(rows.stop - rows.start, np.uint64)
        for column, key in keyed:
            values = column.values[rows]
            total += _of_numbers(key, values) if column.kind == "numbers" else by_level[column][values]
        return total

    return np.concatenate(side_by_side(sums, blocks(count, 2**15))).view(np.int64)


def _of_numbers(key: int, values: NDArray[np.float64]) -> NDArray[np.uint64]:
    with np.errstate(over="ignore"):  # in single precision, since formats keep more or fewer digits; -0 becomes 0
        single = values.astype(np.float32) + np.float32(0)
    return sample_bits(key, single.view(np.int32)) * ~np.isnan(single)
