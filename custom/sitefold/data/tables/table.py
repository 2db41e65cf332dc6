"""A table's columns by name, as text or as numbers."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from sitefold.data.names import column_key, some_of
from sitefold.data.tables import cells
from sitefold.errors import InputError
from sitefold.settings.schema import Data

Columns = Mapping[str, Callable[[], pl.Series]]  # each reads its cells as they are stored: text, or typed


@dataclass(frozen=True)
class Original:
    """A file's own rows and columns, with those that are not data."""

    columns: Callable[[], list[pl.Series]]  # each named as in the file
    rows: pl.Series  # where the table's rows are among them


@dataclass(frozen=True, eq=False)
class Table:
    """Columns are parsed one at a time: ask all about one before the next.

    Polars' threads do not survive a fork, so turn a table into tensors before a DataLoader's workers get any of it.
    """

    path: Path
    _columns: Columns
    _rows: int
    where: Callable[[int], str]  # a row's file and line, for a message
    _data: Data
    notes: list[str]  # on how the file was read
    original: Original
    _numbers: Mapping[str, pl.Series] = field(default_factory=dict)  # the columns that came parsed
    _has_points: bool = True  # 1.234 is a fraction, where no cell tells
    _last: threading.local = field(default_factory=threading.local, init=False)

    def __len__(self) -> int:
        return self._rows

    @property
    def columns(self) -> list[str]:
        """As the header spells them."""
        return list(self._columns)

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
        return self._column(column).text

    def as_written(self, column: str) -> pl.Series:
        """Stripped strings with no null, for a column of names in which "NA" may be one."""
        return self.verbatim(column).str.strip_chars()

    def verbatim(self, column: str) -> pl.Series:
        """Strings with no null, and with their outer spaces."""
        return cells.written(self._columns[column]()).fill_null("")

    def numbers(self, column: str) -> pl.Series:
        """Float64, and null where the value is missing or is no finite number. True is 1."""
        read = self._column(column)
        if read.doubtful is not None:
            value = read.text[read.doubtful]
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
        return bool(len(read.words) or (read.numbers > 19000000).any()) and cells.is_dates(read.text)

    def take(self, rows: list[int] | pl.Series) -> "Table":
        """Only these rows, in this order."""
        taken = pl.Series(rows).cast(pl.Int64)
        return replace(
            self,
            _columns={name: partial(_gathered, read, taken) for name, read in self._columns.items()},
            _numbers={name: numbers.gather(taken) for name, numbers in self._numbers.items()},
            _rows=len(rows),
            where=lambda row: self.where(rows[int(row)]),
            original=replace(self.original, rows=self.original.rows.gather(taken)),
        )

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {column_key(column): column for column in self._columns}

    @cached_property
    def _file_marks(self) -> set[str]:
        """The decimal marks of the columns that hold numbers alone. A list such as 1,2 among words says nothing."""
        marks: set[str] = set()
        for name, read in self._columns.items():
            if (stored := read()).dtype == pl.String and not name.startswith("Unnamed: "):
                text = cells.without(cells.present(stored.head(10_000)), cells.MISSING_AMONG_NUMBERS).drop_nulls()
                if text.str.contains(r"^[+\-−]?[\d.,]").all():
                    marks |= cells.decimal_marks(text)
        return marks

    def _column(self, name: str) -> "_Column":
        last = vars(self._last)  # this thread's
        if name not in last:
            last.clear()
            words, codes = cells.missing_in(self._data, name)
            last[name] = _without_codes(self._read(name, words), codes)
        return last[name]

    def _read(self, name: str, missing: list[str]) -> "_Column":
        def stored() -> pl.Series:
            return self._columns[name]().alias(name)

        typed = self._numbers[name].alias(name) if name in self._numbers else stored()
        if typed.dtype.is_numeric() and not (numbers := typed.cast(pl.Float64).fill_nan(None)).is_infinite().any():
            return _Column(lambda: cells.written(stored()).str.strip_chars().set(numbers.is_null(), None), numbers)
        text = cells.without_words(cells.written(stored() if name in self._numbers else typed), missing)
        return self._plain(text) or self._parsed(text)

    def _parsed(self, stored: pl.Series) -> "_Column":
        spellings = stored.unique(maintain_order=True).drop_nulls()  # few in a column of words, however long it is
        text = cells.present(spellings)
        mark, is_doubtful = self._decimal_mark(text)
        rest = cells.without(text, cells.MISSING_AMONG_NUMBERS)
        pointed = cells.with_points(rest, mark)
        numbers = cells.numbers_of(pointed)
        if numbers.count() and numbers.count() == rest.count():
            text = rest if is_doubtful.any() else pointed
        rows = stored.cast(pl.Enum(spellings)).to_physical()
        words, doubtful = (one.gather(rows).arg_true() for one in (numbers.is_null() & text.is_not_null(), is_doubtful))
        return _Column(partial(text.gather, rows), numbers.gather(rows), words, doubtful[0] if len(doubtful) else None)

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

    def _plain(self, stored: pl.Series) -> "_Column | None":
        """The short way, for nearly all of a large table: numbers alone, with a decimal mark that is plain to see."""
        head = stored.head(200).to_list()
        if any(cell and cell[0].isalpha() and cell not in cells.MISSING for cell in head):
            return None
        mark = next((sure[1] for cell in head if cell and (sure := cells.SURE_MARK.fullmatch(cell))), None)
        may_mislead = mark != "." and stored.str.contains(".", literal=True).any()
        if may_mislead and (mark or "," in self._file_marks or not (self._file_marks or self._has_points)):
            return None
        text = stored.str.replace_all(",", ".", literal=True) if mark == "," else stored
        numbers = cells.finite(text.cast(pl.Float64, strict=False))
        if numbers.has_nulls() and not set(stored.filter(numbers.is_null()).unique()) <= {None, *cells.MISSING}:
            return None
        return _Column(lambda: text.set(numbers.is_null(), None), numbers)


@dataclass(frozen=True)
class _Column:
    make_text: Callable[[], pl.Series]
    numbers: pl.Series
    words: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.UInt32))  # rows with a value, and no number
    doubtful: int | None = None  # the first row such as 1,234, if nothing settles it

    @cached_property
    def text(self) -> pl.Series:
        return self.make_text()


def _without_codes(column: _Column, codes: list[float]) -> _Column:
    if not codes or not (is_code := column.numbers.is_in(codes).fill_null(False)).any():
        return column
    return replace(column, make_text=lambda: column.text.set(is_code, None), numbers=column.numbers.set(is_code, None))


def _gathered(read: Callable[[], pl.Series], rows: pl.Series) -> pl.Series:
    return read().gather(rows)
