"""The rows of one table or of several, and which side and patient each belongs to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sitefold.config.reading import shown
from sitefold.data.names import PARTS, counted
from sitefold.data.splits import Identities, identify_groups
from sitefold.data.tables.table import Table
from sitefold.errors import InputError

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Rows:
    tables: Sequence[Table]

    @property
    def path(self) -> Path:
        return self.tables[0].path

    def text(self, name: str, setting: str = "data.target") -> pl.Series:
        return self._joined(Table.text, name, setting)

    def numbers(self, name: str, setting: str = "data.target") -> pl.Series:
        return self._joined(Table.numbers, name, setting)

    def as_written(self, name: str) -> pl.Series:
        return self._joined(Table.as_written, name, "data.target")

    def where(self, row: int) -> str:
        for table in self.tables:
            if row < len(table):
                break
            row -= len(table)
        return table.where(row)

    def refuse(self, is_bad: pl.Series | Mask, name: str, problem: str, cure: str) -> None:
        """Raise for the first such row, if there is one."""
        if bad := np.flatnonzero(is_bad).tolist():
            cell = self.as_written(name)[bad[0]]
            raise InputError(
                f"{self.where(bad[0])}: {shown(cell) if cell else 'the empty cell'} in the column {name!r} {problem}"
                f"{f' (the first of {len(bad):,} such rows)' * (len(bad) > 1)}. {cure}"
            )

    def groups(
        self, name: str | Literal[False] | None, is_test: Mask, order: Sequence[int] | None = None
    ) -> Identities | None:
        """With `order`, of those rows, as `is_test` has them."""
        if not name:
            return None
        cells = self.text(name, "data.group")
        self.refuse(
            cells.is_null(), name, "names no group", "Fill it in; a patient with one row may have any new name."
        )
        return identify_groups(
            (cells if order is None else cells.gather(list(order))).to_list(), is_test, str(self.path)
        )

    def _joined(self, read: Callable[[Table, str], pl.Series], name: str, setting: str) -> pl.Series:
        return pl.concat([read(table, table.require(name, setting)) for table in self.tables])


def given_sides(tables: Sequence[Table], column: str | None) -> tuple[list[Table], Mask, list[str]]:
    """By a second table, or by `column`: the rows that are used, which of them are for test, and notes."""
    parts = [
        _parts(table, column and table.find(column), bool(place), len(tables)) for place, table in enumerate(tables)
    ]
    if not (parts[0] == "train").any():
        raise InputError(f"{tables[0].path}: no row says train in the column {column!r}. Correct it, or remove it.")
    is_unused = (parts[0] == "val") & any((part == "test").any() for part in parts)
    notes = []
    if is_unused.any():
        tables, parts[0] = [tables[0].take(np.flatnonzero(~is_unused)), *tables[1:]], parts[0].filter(~is_unused)
        notes.append(f"Scores come from the test rows; not used: {counted(int(is_unused.sum()), 'validation row')}.")
    return list(tables), (pl.concat(parts) != "train").to_numpy(), notes


def _parts(table: Table, column: str | None, is_test: bool, files: int) -> pl.Series:
    whole = pl.repeat("test" if is_test else "train", len(table), eager=True)
    if not column:
        return whole
    rows, parts = Rows([table]), table.as_written(column).str.to_lowercase().replace_strict(PARTS, default=None)
    cure = f"If the column means something else, rename it, or list {column!r} in data.ignore."
    rows.refuse(parts.is_null(), column, "should be train, test or val", cure)
    if files > 1:
        rows.refuse(parts == ("train" if is_test else "test"), column, "contradicts the file's name", cure)
    return whole if is_test else parts
