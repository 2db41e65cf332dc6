"""The rows of a file before anything is known of their meaning, and the limits on a table.

Polars reads a text file with one row on each line, and Python's csv module any other.
"""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from stat import S_ISREG

import chardet
import numpy as np
import polars as pl

from sitefold.config.schema import Data
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.splits import Indices
from sitefold.data.tables.table import MISSING, sure_mark
from sitefold.errors import InputError

MOST_BYTES = 4 * 2**30
MOST_LINES = 5_000_000
MOST_COLUMNS = 32_768
MOST_CELLS = 500_000_000
LONGEST_CELL = 131_072  # characters; the csv module's own limit
_CELL_END = "\x1f"

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
LONGEST_LINE = 1_000_000  # characters
_WESTERN = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]  # all that stored runs knew, and their classes are named so
_UNSURE = 0.03  # chardet's confidence in nearly all its wrong answers is lower
_OTHERS = ["cp1250", "cp1251", "cp1254", "cp932", "gb18030"]  # with more, a few words would mislead chardet
_NOT_TEXT = '{} is not text in {}. Save it as UTF-8, or name its own: data.encoding = "cp1252".'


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


def read_utf8(path: Path, data: Data) -> tuple[bytes, list[str]]:
    """The file's content, and a note that names its encoding if that was detected and is not Unicode."""
    content = path.read_bytes()
    known = _WESTERN + _OTHERS if preprocessing_of(data).version > 2 else _WESTERN
    found = chardet.detect(words := _foreign_words(content), include_encodings=known)
    told = "UTF-8" if content.startswith(codecs.BOM_UTF8) else data.encoding
    encoding = told or found["encoding"] or "UTF-8"
    try:
        codec = codecs.lookup(encoding).name
        if not told and found["confidence"] < _UNSURE and words.decode(codec) != words.decode("cp1252"):
            raise NotATable(f'{path} may be in {encoding}. Save it as UTF-8, or say which: data.encoding = "{codec}".')
        if b"\n" not in "\n".encode(codec):  # it would cut the rows elsewhere, and make a header of several
            raise LookupError
        content = content if codec == "utf-8" else content.decode(codec).encode()
    except UnicodeError:
        raise NotATable(_NOT_TEXT.format(path, encoding)) from None
    except (LookupError, ValueError):
        raise InputError(f'data.encoding: {encoding!r} is no encoding. Name one such as "cp1252" or "utf-8".') from None
    return content, [] if data.encoding or codec.startswith("utf") else [f"{path} is read as {codec} (data.encoding)."]


def _foreign_words(content: bytes) -> bytes:
    """Those outside ASCII, each once. chardet expects prose, not numbers and a few words over and over."""
    lines = () if content.isascii() else islice((line for line in io.BytesIO(content) if not line.isascii()), 1000)
    return b" ".join(dict.fromkeys(word for word in re.split(rb"[\t-@]", b"".join(lines)) if not word.isascii()))


def text_lines(path: Path, content: bytes, longest: int = LONGEST_LINE) -> Iterator[str]:
    file = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    try:
        for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
            if len(line) > longest:
                raise PastLimit(f"{path}, line {number}", f"{longest:,} characters")
            if number > MOST_LINES:
                raise PastLimit(path, f"{MOST_LINES:,} lines")
            yield line.removeprefix("\ufeff")  # also where files were joined
    except UnicodeError:
        raise NotATable(_NOT_TEXT.format(path, "UTF-8")) from None


def text_sheets(path: Path, content: bytes, may_parse: Callable[[str], bool]) -> list[Sheet]:
    """One for each separator, the least likely by chance first. `may_parse` tells a column whose text is not needed."""
    lengths = np.fromiter(map(len, islice(io.BytesIO(content), MOST_LINES + 1)), np.int64)
    if len(lengths) > MOST_LINES:
        raise PastLimit(path, f"{MOST_LINES:,} lines")
    rows = {mark: partial(_rows, path, content, mark) for mark in "\t;|,"}

    def grid(separator: str, first: int, names: list[str]) -> Grid:
        check_shape(path, len(lengths) - first + 1, len(names))
        parsed = [False, *map(may_parse, names[1:])]  # a footer's words are in the first column
        by_polars = _by_polars(content, lengths, separator, first, parsed)
        return by_polars or Grid.of((row for row in rows[separator]() if row[0] >= first), len(names))

    return [Sheet(f"{path}, line", rows[mark], partial(grid, mark), separator=mark) for mark in rows]


def _rows(path: Path, content: bytes, separator: str) -> Iterator[Row]:
    number, taken = 1, list[str]()  # the row's first line, and all its lines

    def lines() -> Iterator[str]:
        for line in text_lines(path, content):
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True):
            if len(taken) > 1 or (cells and cells[-1].endswith("\n")):  # a cell may hold lines, but not whole rows
                next(csv.reader(taken, delimiter=separator, skipinitialspace=True, strict=True))
                if len(cells) > 2 and all(line.count(separator) >= len(cells) - 1 for line in taken):
                    raise csv.Error
            if len(cells) > 1000:
                check_shape(f"{path}, line {number}", number, len(cells))
            yield number, cells
            number += len(taken)
            taken.clear()
    except csv.Error:
        if max(map(len, taken)) > LONGEST_CELL:
            raise PastLimit(f"{path}, line {number}", f"{LONGEST_CELL:,} characters in a cell") from None
        problem = "a quote is not closed, so later rows lie inside a cell"
        raise InputError(f"{path}, line {number}: {problem}. Close or remove it.") from None


def _by_polars(content: bytes, lengths: np.ndarray, separator: str, first: int, may_parse: list[bool]) -> Grid | None:
    """None unless each line from `first` on is one row. `lengths` are those of all the lines."""
    starts = np.cumsum(np.append(0, lengths))[first - 1 :]
    if not len(starts) or lengths.max() > LONGEST_CELL or len(content[: starts[0]].splitlines()) != first - 1:
        return None
    read = partial(
        pl.read_csv, content, has_header=False, separator=separator, skip_lines=first - 1, missing_columns="insert"
    )
    texts, cells = {str(place): pl.String for place in range(len(may_parse))}, None
    with suppress(pl.exceptions.PolarsError):  # a word among the numbers
        head = read(schema=texts, n_rows=100).to_dict(as_series=False)
        parsed = [name for name, may in zip(head, may_parse, strict=True) if may and sure_mark(head[name]) == "."]
        gaps = {name: mark for name in parsed for mark in set(head[name]).intersection(MISSING)}
        cells = read(schema=texts | dict.fromkeys(parsed, pl.Float64), null_values=gaps or None)
    try:
        cells = read(schema=texts) if cells is None else cells
    except pl.exceptions.PolarsError:
        return None
    words = cells.select(pl.col(pl.String))
    stray = [mark for mark in '"\r\ufeff' if mark.encode()[:1] in content]  # which the csv module reads otherwise
    if len(cells) != len(starts) - 1 or any(column.str.contains_any(stray).any() for column in words if stray):
        return None
    widths, ends_blank = np.full(len(cells), cells.width), cells[:, -1].is_null().arg_true().to_numpy()  # or early
    widths[ends_blank] = [content.count(separator.encode(), *starts[row : row + 2]) + 1 for row in ends_blank.tolist()]
    for column in words[ends_blank] if '"' in stray else ():
        widths[ends_blank] -= column.str.count_matches(separator, literal=True).fill_null(0).to_numpy()
    return Grid(cells, np.arange(len(cells)) + first, widths)
