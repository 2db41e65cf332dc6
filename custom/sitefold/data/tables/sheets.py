"""The rows of a table's file, before anything is known of their meaning. Limits are checked first."""

import csv
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl
from charset_normalizer import from_bytes

from sitefold.data.tables.endings import PARQUET_ENDINGS, WORKBOOK_ENDINGS
from sitefold.errors import InputError

MOST_BYTES = 4 * 2**30
MOST_WORKBOOK_BYTES = 256 * 2**20  # also when unpacked
MOST_COLUMN_BYTES = 2**30
MOST_LINES = 5_000_000
MOST_COLUMNS = 32_768
MOST_CELLS = 500_000_000
LONGEST_LINE = 1_000_000  # characters
LONGEST_CELL = 131_072  # the csv module's own limit
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what spreadsheets write

# ASCII's own marks. A row travels as one string, since a Python object for each cell would cost minutes and gigabytes.
CELL_END, ROW_END = "\x1f", "\x1e"
Record = tuple[int, str]  # the line that a row starts on, and its cells joined by CELL_END
Row = tuple[int, list[str]]


class NotATable(InputError):
    pass


class PastLimit(InputError):
    def __init__(self, where: object, limit: str) -> None:
        super().__init__(f"{where} has more than {limit}, the limit for a table. Leave out what is not needed.")


class LongCell(PastLimit):
    def __init__(self, where: object) -> None:
        super().__init__(where, f"{LONGEST_CELL:,} characters in a cell")


@dataclass(frozen=True)
class Sheet:
    """A text file, a Parquet file or one sheet of a workbook."""

    path: Path
    records: Callable[[str, bool], Iterator[Record]]  # those not blank, for a separator; True: check the cells
    separators: str = CELL_END  # those that it may have, the least likely by chance first
    name: str | None = None

    def rows(self, separator: str, most: int | None = None) -> list[Row]:
        return [(line, cells_of(record)) for line, record in islice(self.records(separator, False), most)]

    def where(self, line: int) -> str:
        sheet = f", sheet {self.name!r}" if self.name else ""
        return f"{self.path}{sheet}, {'row' if self.separators == CELL_END else 'line'} {line}"


def cells_of(record: str) -> list[str]:
    return [cell.strip() for cell in record.split(CELL_END)]


def cell_at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def open_sheets(path: Path, most_bytes: int = MOST_BYTES) -> list[Sheet]:
    is_workbook = path.name.lower().endswith(WORKBOOK_ENDINGS)
    check_file(path, min(most_bytes, MOST_WORKBOOK_BYTES) if is_workbook else most_bytes)
    if is_workbook:
        from sitefold.data.tables.workbooks import sheets_of

        return [Sheet(path, partial(_frame_records, frame, 1), name=name) for name, frame in sheets_of(path).items()]
    if path.name.lower().endswith(PARQUET_ENDINGS):
        from sitefold.data.tables.parquet import as_text

        return [Sheet(path, partial(_frame_records, as_text(path), 0))]
    return [Sheet(path, partial(_text_records, path, _encoding(path)), "\t;|,")]


def check_file(path: Path, most_bytes: int = MOST_BYTES) -> None:
    with _reading(path):
        if not path.is_file():  # a pipe or a device might never end
            raise NotATable(f"{path} is not a file. Put the table itself there.")
        if path.stat().st_size > most_bytes:
            raise PastLimit(path, f"{most_bytes // 2**20:,} MiB")


def check_shape(path: Path, rows: int, columns: int) -> None:
    limits = {"rows": (rows, MOST_LINES), "columns": (columns, MOST_COLUMNS), "cells": (rows * columns, MOST_CELLS)}
    for unit, (count, most) in limits.items():
        if count > most:
            raise PastLimit(path, f"{most:,} {unit}")


def check_text(column: pl.Series, where: str) -> None:
    if column.str.len_bytes().cast(pl.Int64).sum() > MOST_COLUMN_BYTES:
        raise PastLimit(where, f"{MOST_COLUMN_BYTES // 2**20:,} MiB of text")
    if (column.str.len_chars() > LONGEST_CELL).any():
        raise LongCell(where)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise NotATable(f'{path} is not text that Sitefold can read. Save it as "CSV UTF-8".') from None


def _encoding(path: Path) -> str:
    """From the first part of the file that is more than ASCII. The lines are counted on the way."""
    sample, feeds, returns = b"", 0, 0
    with _reading(path), path.open("rb") as file:
        while block := file.read(2**22):
            while block[-1] > 127 and len(block) < 2**22 + 2**12 and (more := file.read(2)):  # a whole character
                block += more
            feeds += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # faster than block.count
            returns += 0 if feeds else block.count(b"\r")
            if max(feeds, returns) > MOST_LINES:
                raise PastLimit(path, f"{MOST_LINES:,} lines")
            sample = sample or (b"" if block.isascii() else block)
    fitting = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    # Its own ranking goes by how like prose the text is, which says nothing of a table.
    return min((match.encoding for match in fitting), key=_ENCODINGS.index, default="utf_8")


def text_lines(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    return _lines(path, _encoding(path), longest)


def _lines(path: Path, encoding: str, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    with _reading(path), path.open(encoding=encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
            if len(line) > longest:
                raise PastLimit(f"{path}, line {number}", f"{longest:,} characters")
            yield number, line.removeprefix("\ufeff").replace(CELL_END, " ").replace(ROW_END, " ")


def _text_records(path: Path, encoding: str, separator: str, strict: bool) -> Iterator[Record]:
    lines = _lines(path, encoding)

    def continued(taken: list[str]) -> Iterator[str]:
        for _, line in lines:
            taken.append(line)
            yield line

    for number, line in lines:
        if '"' in line:
            taken = [line]
            try:
                cells = next(csv.reader(chain([line], continued(taken)), delimiter=separator, skipinitialspace=True))
                if strict and (len(taken) > 1 or cells[-1].endswith("\n")):
                    _check_quotes(taken, separator, len(cells))
            except csv.Error:
                if max(map(len, taken)) > LONGEST_CELL:
                    raise LongCell(f"{path}, line {number}") from None
                problem = "a quote is not closed, so later rows lie inside a cell"
                raise InputError(f"{path}, line {number}: {problem}. Close or remove it.") from None
            record = CELL_END.join(cells)
        else:
            record = line.removesuffix("\n").replace(separator, CELL_END)
        if len(record) >= MOST_COLUMNS and record.count(CELL_END) >= MOST_COLUMNS:
            raise PastLimit(f"{path}, line {number}", f"{MOST_COLUMNS:,} columns")
        if strict and len(record) > LONGEST_CELL and max(map(len, record.split(CELL_END))) > LONGEST_CELL:
            raise LongCell(f"{path}, line {number}")
        if record and not record.isspace():  # CELL_END counts as a space
            yield number, record


def _check_quotes(lines: list[str], separator: str, width: int) -> None:
    """A cell may hold several lines, but not lines that are each a whole row."""
    next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    if width > 2 and all(line.count(separator) >= width - 1 for line in lines):
        raise csv.Error


def _frame_records(frame: pl.DataFrame, first: int, separator: str, strict: bool) -> Iterator[Record]:
    cells = pl.all().fill_null("").str.replace_all(f"[{CELL_END}{ROW_END}]", " ")
    parts = (part.select(pl.concat_str(cells, separator=CELL_END)).to_series() for part in frame.iter_slices())
    return ((row, record) for row, record in enumerate(chain.from_iterable(parts), first) if record.strip())
