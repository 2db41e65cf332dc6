"""A Parquet file, which knows its columns' names and types, and is read a column at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl

from sitefold.data.tables.cells import written
from sitefold.data.tables.sheets import NotATable, check_shape, check_text
from sitefold.errors import InputError


def columns_of(path: Path) -> tuple[int, dict[str, Callable[[], pl.Series]]]:
    """The number of rows, and what reads each column."""
    with _reading(path):
        frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        names, rows = frame.collect_schema().names(), frame.select(pl.len()).collect().item()
    check_shape(path, rows, len(names))
    return rows, {name: partial(_column, path, frame, place) for place, name in enumerate(names)}


def as_text(path: Path) -> pl.DataFrame:
    """With the names as its first row. Columns that no cell could hold are left out."""
    columns = (read() for read in columns_of(path)[1].values())
    return pl.DataFrame([pl.Series(one.name, [one.name]).append(written(one)) for one in columns if is_flat(one)])


def is_flat(column: pl.Series) -> bool:
    return not column.dtype.is_nested() and column.dtype != pl.Binary


def flat(path: Path, read: Callable[[], pl.Series]) -> pl.Series:
    if not is_flat(column := read()):
        raise InputError(
            f"{path}: the column {column.name!r} holds lists or bytes. Make plain columns of it, or list it in "
            "data.ignore."
        )
    return column


def _column(path: Path, frame: pl.LazyFrame, place: int) -> pl.Series:
    with _reading(path):
        column = frame.select(pl.nth(place)).collect().to_series()
    if column.dtype == pl.List(pl.String):  # several labels
        column = column.list.join("|")
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):  # the file stores a repeated text once
        check_text(column.cast(pl.String), f"{path}, column {column.name!r}")
    return column


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise NotATable(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}. Write it again.") from None
