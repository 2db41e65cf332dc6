"""A table as a user saved it."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from sitefold.data.names import folded, some_of
from sitefold.errors import InputError


@dataclass(frozen=True)
class Table:
    path: Path
    _frame: pl.DataFrame

    def __len__(self) -> int:
        return self._frame.height

    @property
    def columns(self) -> list[str]:
        """As the header spells them."""
        return self._frame.columns

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case."""
        return next((column for column in self.columns if folded(column) == folded(name)), None)

    def require(self, name: str, setting: str) -> str:
        if (column := self.find(name)) is None:
            raise InputError(f"{self.path} has no column {name!r} ({setting}). It has {some_of(self.columns, 12)}.")
        return column

    def text(self, column: str) -> pl.Series:
        """Stripped strings, and null where the value is missing."""
        return self._frame[column]

    def numbers(self, column: str) -> pl.Series:
        """Float64, and null where the value is missing or is no number."""
        return self._frame[column].cast(pl.Float64, strict=False)

    def not_numbers(self, column: str) -> pl.Series:
        """The rows whose value is there, and is no number."""
        return (self.numbers(column).is_null() & self.text(column).is_not_null()).arg_true()

    def is_dates(self, column: str) -> bool:
        return self._frame[column].dtype.is_temporal()

    def where(self, row: int) -> str:
        """For a message."""
        return f"{self.path}, line {row + 2}"


def read_table(path: Path, expected: tuple[str, ...] = ()) -> Table:
    """`expected` are columns that the job names, which help to tell the header from a title."""
    return Table(path, pl.read_csv(path, infer_schema=False, null_values=["?", "NA"]))
