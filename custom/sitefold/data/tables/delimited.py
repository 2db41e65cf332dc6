"""CSV and TSV files. Polars reads those with one whole row on each line, and Python's csv module any other."""

import csv
import io
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from sitefold.data.tables.cells import MISSING
from sitefold.data.tables.sheets import LONGEST_CELL, MOST_LINES, Grid, PastLimit, Row, Sheet, check_shape
from sitefold.data.text_files import not_text
from sitefold.errors import InputError

LONGEST_LINE = 1_000_000  # characters
LEADING_COLUMNS = 5  # stay text, since a row may say "Total" in one of them
_NUMBER = re.compile(r"-?\d*\.?\d+([eE][+-]?\d+)?")


def sheets_of(path: Path, content: bytes) -> list[Sheet]:
    """One for each separator, the least likely by chance first."""
    lines = count_lines(path, content)
    rows = {mark: partial(_rows, path, content, mark) for mark in "\t;|,"}

    def grid(separator: str, first: int, width: int) -> Grid:
        check_shape(path, lines - first + 1, width)
        below = (row for row in rows[separator]() if row[0] >= first)
        return _regular_grid(content, separator, first, lines, width) or Grid.of(below, width)

    return [Sheet(f"{path}, line", rows[mark], partial(grid, mark), separator=mark) for mark in rows]


def count_lines(path: Path, content: bytes) -> int:
    if (lines := (_count(content, "\n") or _count(content, "\r")) + (content[-1:] not in b"\r\n")) > MOST_LINES:
        raise PastLimit(path, f"{MOST_LINES:,} lines")
    return lines


def text_lines(path: Path, content: bytes, longest: int = LONGEST_LINE) -> Iterator[str]:
    file = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    try:
        for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
            if len(line) > longest:
                raise PastLimit(f"{path}, line {number}", f"{longest:,} characters")
            yield line.removeprefix("\ufeff")  # where files were joined
    except UnicodeError:
        raise not_text(path, "UTF-8") from None


def _count(content: bytes, mark: str) -> int:
    """Four times as fast as `bytes.count`."""
    parts = np.array_split(np.frombuffer(content, np.uint8), 1 + len(content) // 2**19)
    return int(sum(np.count_nonzero(part == ord(mark)) for part in parts))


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
                check_shape(f"{path}, line {number}", 1, len(cells))
            yield number, cells
            number += len(taken)
            taken.clear()
    except csv.Error:
        if max(map(len, taken)) > LONGEST_CELL:
            raise PastLimit(f"{path}, line {number}", f"{LONGEST_CELL:,} characters in a cell") from None
        problem = "a quote is not closed, so later rows lie inside a cell"
        raise InputError(f"{path}, line {number}: {problem}. Close or remove it.") from None


def _regular_grid(content: bytes, separator: str, first: int, last: int, width: int) -> Grid | None:
    """None unless each of these lines is one whole row: polars would pad a short one, and does not number lines."""
    above, texts = b"".join(islice(io.BytesIO(content), first - 1)), {str(place): pl.String for place in range(width)}
    read = partial(pl.read_csv, content, has_header=False, separator=separator, skip_lines=first - 1, schema=texts)
    rows = last - first + 1
    spare = _count(content, separator) - _count(above, separator) - rows * (width - 1)  # these must be within cells
    if spare < 0 or len(above.splitlines()) != first - 1:
        return None
    try:
        gaps = {} if separator == ";" else _number_columns(read(n_rows=100))  # beside semicolons, 1.234 may be 1234
        frame = read(schema=texts | dict.fromkeys(gaps, pl.Float64), null_values=gaps or None)
    except pl.exceptions.PolarsError:
        return None
    for words in frame.select(pl.col(pl.String).str.join("")).row(0):
        if any(mark in words for mark in '"\r\x1f\ufeff'):
            return None
        spare -= words.count(separator)
    is_long = frame.select(pl.sum_horizontal(pl.col(pl.String).str.len_bytes())).to_series() > LONGEST_CELL
    if spare or len(frame) != rows or is_long.any():
        return None
    step = 1 + width // 32  # each reading passes over the whole file
    block = lru_cache(4)(lambda start: read(columns=range(start, min(start + step, width))))

    def text(place: int) -> pl.Series:
        return block(place - place % step).to_series(place % step) if str(place) in gaps else frame.to_series(place)

    return Grid(frame, text, pl.int_range(first, last + 1, eager=True), pl.repeat(width, rows, eager=True))


def _number_columns(head: pl.DataFrame) -> dict[str, str]:
    """Those that begin with plain numbers, each with its mark for a missing value."""
    found = {}
    for column in head.get_columns()[LEADING_COLUMNS:]:
        cells = set(column.drop_nulls())
        words = {cell for cell in cells if not _NUMBER.fullmatch(cell)}
        if len(words) < min(2, len(cells)) and words.issubset(MISSING):
            found[column.name] = min(words, default="NA")
    return found
