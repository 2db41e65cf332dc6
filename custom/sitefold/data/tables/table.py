"""A table's columns by name, as text or as numbers."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import polars as pl

from sitefold.data.names import column_key, some_of
from sitefold.data.splits import Indices
from sitefold.data.tables import cells
from sitefold.errors import InputError
from sitefold.settings.schema import Data


@dataclass(frozen=True)
class Parsed:
    """What one column's cells say."""

    text: Callable[[], pl.Series]
    numbers: pl.Series
    words: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.UInt32))  # rows with a value, and no number
    doubtful: int | None = None  # the first row such as 1,234, if nothing settles it


@dataclass(frozen=True, eq=False)
class Table:
    """Some rows of a file. Columns are parsed one at a time: ask all about one before the next.

    Polars' threads do not survive a fork, so turn a table into tensors before a DataLoader's workers get any of it.
    """

    path: Path
    original: dict[str, pl.Series]  # the file's cells, with its totals and remarks; each series has the file's name
    rows: Indices  # this table's among those
    _place: Callable[[int], str]  # of a row of the original
    _data: Data
    notes: list[str]  # on how the file was read
    _has_points: bool = True  # 1.234 is a fraction, where no cell tells
    _marks: str = ""  # the decimal mark of the columns that the reader has parsed
    _checked: Callable[[pl.Series], pl.Series] = lambda column: column  # before a column is used
    _last: threading.local = field(default_factory=threading.local, init=False)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> list[str]:
        """As the header spells them."""
        return list(self.original)

    def where(self, row: int) -> str:
        """A row's file and line, for a message."""
        return self._place(self.rows[row])

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case."""
        return self._by_key.get(column_key(name))

    def require(self, name: str, setting: str) -> str:
        if (column := self.find(name)) is None:
            names = some_of([name[:40] for name in self.columns], 12)
            raise InputError(f"{self.path} has no column {name!r} ({setting}). It has {names}.")
        return column

    def text(self, column: str) -> pl.Series:
        """Stripped strings, and null where the value is missing. In a column of numbers, 1,5 is 1.5."""
        return self._column(column).text()

    def as_written(self, column: str) -> pl.Series:
        """Stripped strings with no null, for a column of names in which "NA" may be one."""
        return self.verbatim(column).str.strip_chars()

    def verbatim(self, column: str) -> pl.Series:
        """Strings with no null, and with their outer spaces."""
        return cells.written(self._stored(column)).fill_null("")

    def numbers(self, column: str) -> pl.Series:
        """Float64, and null where the value is missing or is no finite number. True is 1."""
        read = self._column(column)
        if read.doubtful is not None:
            value = read.text()[read.doubtful]
            raise InputError(
                f"{self.where(read.doubtful)}: {value} in the column {column!r} could be {value.replace(',', '.')} or "
                f"{value.replace(',', '').replace('.', '')}, and the file's other numbers do not settle it. "
                "Save it without thousands marks, or with another number of decimals."
            )
        return read.numbers

    def not_numbers(self, column: str) -> pl.Series:
        """The rows whose value is there, and is no number."""
        return self._column(column).words

    def is_dates(self, column: str) -> bool:
        read = self._column(column)
        return bool(len(read.words) or (read.numbers.head(10_000) > 19000000).any()) and cells.is_dates(read.text())

    def take(self, rows: list[int] | Indices) -> "Table":
        """Only these rows, in this order."""
        return replace(self, rows=self.rows[rows])

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {column_key(column): column for column in self.original}

    @cached_property
    def _are_first_rows(self) -> bool:
        return np.array_equal(self.rows, np.arange(len(self)))

    def _stored(self, name: str) -> pl.Series:
        column = self._checked(self.original[name]).alias(name)
        return column.head(len(self)) if self._are_first_rows else column.gather(self.rows)

    def _column(self, name: str) -> Parsed:
        last = vars(self._last)  # this thread's
        if name not in last:
            last.clear()
            words, codes = cells.missing_in(self._data, name)
            read = last[name] = self._read(self._stored(name), words)
            if codes and (is_code := read.numbers.is_in(codes).fill_null(False)).any():
                numbers = read.numbers.set(is_code, None)
                last[name] = replace(read, text=lambda: read.text().set(is_code, None), numbers=numbers)
        return last[name]

    def _read(self, stored: pl.Series, missing: list[str]) -> Parsed:
        if stored.dtype.is_numeric():
            numbers = stored.cast(pl.Float64)
            if np.isfinite(numbers.sum()) or np.isfinite((numbers := numbers.fill_nan(None)).sum()):
                return Parsed(lambda: cells.written(stored).set(numbers.is_null(), None), numbers)
        text = cells.without_words(cells.written(stored), missing)
        return _plain_numbers(text) or self._by_spelling(text)

    def _by_spelling(self, stored: pl.Series) -> Parsed:
        spellings = stored.unique(maintain_order=True).drop_nulls()  # few in a column of words, however long it is
        text = cells.present(spellings)
        mark, is_doubtful = self._decimal_mark(text)
        rest = cells.without(text, cells.MISSING_AMONG_NUMBERS)
        pointed = cells.with_points(rest, mark)
        numbers = cells.numbers_of(pointed)
        if numbers.count() and numbers.count() == rest.count():
            text = rest if is_doubtful.any() else pointed
        rows = stored.cast(pl.Enum(spellings)).to_physical().cast(pl.UInt32).rechunk()
        words, doubtful = (one.gather(rows).arg_true() for one in (numbers.is_null() & text.is_not_null(), is_doubtful))
        return Parsed(partial(text.gather, rows), numbers.gather(rows), words, doubtful[0] if len(doubtful) else None)

    def _decimal_mark(self, text: pl.Series) -> tuple[str, pl.Series]:
        """What it is in a cell such as 1,234, by the column, else by the file. And which cells stay in doubt."""
        either = text.str.contains(cells.EITHER_MARK).fill_null(False)
        if not either.any():
            return ".", either
        own, has_comma = cells.decimal_marks(text), either & text.str.contains(",", literal=True)
        marks = own or self._file_marks
        if self._has_points and not marks:
            return ".", has_comma
        # Among points, another column's 1,5 may well be a list.
        is_weak = self._has_points and not own and marks == {","} and (either != has_comma).any()
        return min(marks, default="."), either & bool(len(marks) != 1 or is_weak)

    @cached_property
    def _file_marks(self) -> set[str]:
        """The decimal marks of the columns that hold numbers alone. A list such as 1,2 among words says nothing."""
        marks = set(self._marks)
        for name in self.columns:
            if (stored := self._stored(name)).dtype == pl.String and not name.startswith("Unnamed: "):
                text = cells.without(cells.present(stored.head(10_000)), cells.MISSING_AMONG_NUMBERS).drop_nulls()
                if text.str.contains(r"^[+\-−]?[\d.,]").all():
                    marks |= cells.decimal_marks(text)
        return marks


def _plain_numbers(stored: pl.Series) -> Parsed | None:
    """The short way, for a column of numbers alone whose first cells show its decimal mark, if it has one."""
    head = stored.head(200).to_list()
    if any(cell and cell[0].isalpha() and cell not in cells.MISSING for cell in head):
        return None
    if (mark := cells.sure_mark(head)) != "." and stored.str.contains(".", literal=True).any():
        return None
    text = stored.str.replace_all(",", ".", literal=True) if mark == "," else stored
    numbers = cells.finite(text.cast(pl.Float64, strict=False))
    if numbers.has_nulls() and not set(stored.filter(numbers.is_null()).unique()) <= {None, *cells.MISSING}:
        return None
    return Parsed(lambda: text.set(numbers.is_null(), None), numbers)
