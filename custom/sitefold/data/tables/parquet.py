"""A Parquet file, which knows its columns' names and types."""

from pathlib import Path

import polars as pl

from sitefold.data.tables.sheets import LONGEST_CELL, NotATable, PastLimit, check_shape
from sitefold.errors import InputError

MOST_COLUMN_BYTES = 2**30


def read_parquet(path: Path) -> pl.DataFrame:
    try:
        frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        check_shape(path, frame.select(pl.len()).collect().item(), len(frame.collect_schema()))
        return frame.collect()
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise NotATable(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}. Write it again.") from None


def checked(path: Path, column: pl.Series) -> pl.Series:
    """A column that is about to be used."""
    where = f"{path}, column {column.name!r}"
    if column.dtype == pl.List(pl.String):  # several labels
        column = column.list.join("|")
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        raise InputError(f"{where} holds lists or bytes. Make plain columns of it, or list it in data.ignore.")
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):  # the file stores a repeated text once
        if column.cast(pl.String).str.len_bytes().cast(pl.Int64).sum() > MOST_COLUMN_BYTES:
            raise PastLimit(where, f"{MOST_COLUMN_BYTES // 2**20:,} MiB of text")
        if (column.cast(pl.String).str.len_chars() > LONGEST_CELL).any():
            raise PastLimit(where, f"{LONGEST_CELL:,} characters in a cell")
    return column
