"""A table's columns as arrays of numbers, categories or dates, and the identities that they give its rows."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sitefold.config.reading import shown
from sitefold.data.names import column_key, name_key
from sitefold.data.splits import Identities, Indices, hash_names, sample_bits
from sitefold.data.tables.table import Table
from sitefold.errors import InputError

_LARGEST = 1e100  # its square must still be a float
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a site's tables, as an array."""

    name: str
    kind: str  # "numbers", "text" or "dates"
    values: NDArray  # numbers: float64, NaN where missing. Else indices into `levels`, and -1 where missing.
    levels: list[str] = field(default_factory=list)  # as `name_key` spells them, sorted
    fault: str | None = None  # an error only if the column is a feature

    def missing(self, rows: Indices | slice = slice(None)) -> NDArray[np.bool_]:
        """Which of these rows have no value."""
        return np.isnan(self.values[rows]) if self.kind == "numbers" else self.values[rows] < 0

    @cached_property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest of its numbers."""
        return float(np.fmin.reduce(self.values)), float(np.fmax.reduce(self.values))


def read_column(tables: Sequence[Table], name: str, kind: str | None = None) -> Column:
    """Read a column of all these tables, in order. With no `kind`, it holds numbers if most of its values are."""
    places = [(table, table.require(name, "a feature")) for table in tables]
    try:
        numbers = pl.concat([table.numbers(column) for table, column in places]).to_numpy()  # null becomes NaN
    except InputError as doubt:  # which does not matter in a column that is ignored, or holds categories
        text = pl.concat([table.text(column) for table, column in places])
        return Column(name, "text", *_coded(text), fault=None if kind == "text" else str(doubt))
    words = sum(len(table.not_numbers(column)) for table, column in places)
    if kind is None and any(table.is_dates(column) for table, column in places):
        kind = "dates"
    elif kind is None and words and words > np.count_nonzero(~np.isnan(numbers)):
        kind = "text"
    if kind in ("text", "dates"):
        values, levels = _coded(pl.concat([_spelled(table, column) for table, column in places]))
        fault = next(filter(None, (_merged_codes(*place) for place in places if kind == "text")), None)
        return Column(name, kind, values, levels, fault)
    read = Column(name, "numbers", numbers)
    return replace(read, fault=_fault(places)) if words or max(map(abs, read.ends)) > _LARGEST else read


def _spelled(table: Table, column: str) -> pl.Series:
    """A number has one spelling, whichever way the file writes it."""
    if not (numbers := table.numbers(column)).count():
        return table.text(column)
    return numbers.cast(pl.String).str.strip_suffix(".0").fill_null(table.text(column))


def _merged_codes(table: Table, column: str) -> str | None:
    """038 and 38 may be one number or two diagnoses. 38.0 is only how a program writes 38."""
    if not (numbers := table.numbers(column)).count():
        return None
    codes = pl.DataFrame({"code": table.text(column).str.strip_suffix(".0"), "number": numbers}).drop_nulls().unique()
    codes = codes.filter(pl.col("code").str.contains(r"^[\d.]+$")).filter(pl.col("number").is_duplicated())
    if codes.is_empty():
        return None
    one, other = codes.sort("number", "code")["code"][:2]
    return (
        f"{table.path}: the column {column!r} has {shown(one)} and {shown(other)}, which would be one category. If "
        "they are one, spell them alike. If they are two codes, put a letter before each code, at every site."
    )


def _coded(text: pl.Series) -> tuple[NDArray[np.int32], list[str]]:
    spellings = text.unique().drop_nulls()
    keys = list(map(name_key, spellings))
    code_of = {key: code for code, key in enumerate(sorted(set(keys)))}
    places = text.cast(pl.Enum(spellings)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
    return np.array([*map(code_of.get, keys), -1], np.int32)[places], list(code_of)


def _fault(places: list[tuple[Table, str]]) -> str | None:
    for table, column in places:
        if len(rows := table.not_numbers(column)):
            others = f" It has {len(rows):,} such values." if len(rows) > 1 else ""
            return (
                f"{table.where(rows[0])}: the column {column!r} holds numbers, and {shown(table.text(column)[rows[0]])}"
                f" is no number.{others} Correct it, or list it in data.missing if it means missing. If these are "
                "categories, list the column in data.categorical; if they are no feature, in data.ignore."
            )
    for table, column in places:
        if len(rows := (table.numbers(column).abs() > _LARGEST).arg_true()):
            return (
                f"{table.where(rows[0])}: the column {column!r} has {shown(table.text(column)[rows[0]])}, which is "
                "too large to compute with. Correct it, or leave the cell empty if the value is missing."
            )
    return None


def row_identities(columns: Iterable[Column], count: int) -> Identities:
    """A hash that tells each row from all others, in any order of rows and columns and in any format.

    Stored runs rely on it. Copies are numbered, or data with few distinct rows would lose whole patterns to the test.
    """
    sums = cell_identities(columns, count).view(np.uint64)
    order = np.argsort(sums, kind="stable")
    copy = np.arange(count) - np.searchsorted(sums[order], sums[order])
    sums[order] += sample_bits(0, copy)
    return sums.view(np.int64)


def cell_identities(columns: Iterable[Column], count: int) -> Identities:
    """A hash that is equal for rows that are equal in these columns."""
    # Each format writes dates in its own way.
    keyed = [(one, int(hash_names([column_key(one.name)])[0])) for one in columns if one.kind != "dates"]
    by_level = {one: np.append(sample_bits(key, hash_names(one.levels)), np.uint64(0)) for one, key in keyed}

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


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` on a few threads, since polars and NumPy release the interpreter's lock."""
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(work, items))


def blocks(count: int, size: int) -> list[slice]:
    """Slices of `size` rows, so that many passes over each stay in the processor's cache."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
