"""The rows of a text file or of a worksheet, before anything is known of their meaning, and the limits on a table."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from stat import S_ISREG

import numpy as np
import polars as pl

from sitefold.data.splits import Indices
from sitefold.errors import InputError

MOST_BYTES = 4 * 2**30
MOST_LINES = 5_000_000
MOST_COLUMNS = 32_768
MOST_CELLS = 500_000_000
LONGEST_CELL = 131_072  # characters; the csv module's own limit
_CELL_END = "\x1f"

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class NotATable(InputError):
    """A file that cannot be a table, which a search for label tables may pass over."""


class PastLimit(InputError):
    def __init__(self, where: object, limit: str) -> None:
        super().__init__(f"{where} has more than {limit}, the limit for a table. Leave out what is not needed.")


@dataclass(frozen=True)
class Grid:
    """The rows below a header, with a column for each of its cells."""

    cells: pl.DataFrame  # text, or Float64 where polars has parsed a column
    lines: Indices
    widths: Indices  # how many cells each row really has

    @classmethod
    def of(cls, rows: Iterable[Row], width: int) -> "Grid":
        # A row travels as one string, since a Python object for each cell would take gigabytes.
        lines, widths, records = [], [], []
        for line, cells in rows:
            if (record := _CELL_END.join(cell.replace(_CELL_END, " ") for cell in cells)).strip():
                lines.append(line)
                widths.append(len(cells) if "".join(cells[width:]).strip() else min(len(cells), width))
                records.append(record)
        frame = pl.Series(records, dtype=pl.String).str.split_exact(_CELL_END, width - 1).struct.unnest()
        return cls(frame, np.array(lines, np.int64), np.array(widths, np.int64))


@dataclass(frozen=True)
class Sheet:
    """A worksheet, or a text file as one separator divides it."""

    where: str  # what a message puts before a line's number
    rows: Callable[[], Iterable[Row]]
    grid: Callable[[int, list[str]], Grid]  # from this line on, with these columns
    name: str = ""
    separator: str = ""

    @cached_property
    def head(self) -> list[Row]:
        """The first 100 rows that are not blank, stripped. With a wrong separator, they may end at a stray quote."""
        stripped = ((line, [cell.strip() for cell in cells]) for line, cells in islice(self.rows(), 100_000))
        rows: list[Row] = []
        with suppress(InputError):
            rows.extend(islice((row for row in stripped if any(row[1])), 100))
        return rows


def check_file(path: Path, most_bytes: int = MOST_BYTES) -> None:
    try:
        if not S_ISREG((status := path.stat()).st_mode):  # a pipe or a device might never end
            raise NotATable(f"{path} is not a file. Put the table itself there.")
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if status.st_size > most_bytes:
        raise PastLimit(path, f"{most_bytes // 2**20:,} MiB")


def check_shape(where: object, rows: int, columns: int) -> None:
    limits = {"rows": (rows, MOST_LINES), "columns": (columns, MOST_COLUMNS), "cells": (rows * columns, MOST_CELLS)}
    for unit, (count, most) in limits.items():
        if count > most:
            raise PastLimit(where, f"{most:,} {unit}")
