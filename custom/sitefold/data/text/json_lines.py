"""JSON Lines, or one JSON array of objects, as a table with a column for each key."""

import json
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from sitefold.data.names import column_key
from sitefold.data.tables.sheets import PastLimit, check_file, check_shape, read_utf8, text_lines
from sitefold.data.tables.table import Table
from sitefold.errors import InputError
from sitefold.settings.schema import Data

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
NESTED = "\0"  # before the JSON of a list or an object, so that no string is taken for one
_MOST_KEYS = 1000
_MOST_ARRAY_BYTES = 2**29  # it is parsed at once
_ONE_A_LINE = "Write one whole object, {...}, on each line"


def read_json_lines(path: Path, label_keys: Collection[str] = (), data: Data | None = None) -> Table:
    """Keys that differ only in letter case are one. Under the `label_keys`, a list is joined by |, as in a table."""
    check_file(path)
    content, notes = read_utf8(path, data := data or Data())
    places: list[str] = []
    spellings: dict[str, str] = {}
    columns: dict[str, dict[int, str]] = {}
    for row, (place, record) in enumerate(_records(path, content)):
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place} is not an object. {_ONE_A_LINE}.")
        places.append(place)
        for key, value in record.items():
            cells = columns.setdefault(spellings.setdefault(column_key(key), key.strip()), {})
            if row in cells:
                raise InputError(f"{path}, {place} has the key {key[:40]!r} twice. Keep one.")
            if isinstance(value, list) and column_key(key) in label_keys:
                value = "|".join(map(str, value))
            cells[row] = _cell(value, f"{path}, {place}")
        if len(columns) > _MOST_KEYS:
            raise PastLimit(path, f"{_MOST_KEYS:,} keys")
        check_shape(path, row + 1, len(columns))
    if not places:
        raise InputError(f"{path} is empty. Export it again.")
    rows = range(len(places))
    series = {name: pl.Series(name, [cells.get(row, "") for row in rows]) for name, cells in columns.items()}
    return Table(path, series, np.arange(len(places)), lambda row: f"{path}, {places[row]}", data, notes)


def parsed(text: str, where: str, cure: str = _ONE_A_LINE) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * (error.lineno > 1)
        raise InputError(f"{where} is not JSON ({error.msg}: {line}column {error.colno}). {cure}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where} is nested too deeply, or has a number that is too long. Correct it.") from None


def _records(path: Path, content: bytes) -> Iterator[tuple[str, Any]]:
    lines = (pair for pair in enumerate(text_lines(path, content, _MOST_ARRAY_BYTES), 1) if pair[1].strip())
    for number, line in lines:
        if line.lstrip().startswith("[") and path.suffix.lower() == ".json":
            check_file(path, _MOST_ARRAY_BYTES)
            items = parsed("".join(chain([line], (rest for _, rest in lines))), str(path), "Correct it")
            yield from ((f"item {place}", item) for place, item in enumerate(items, 1))
        else:
            yield f"line {number}", parsed(line.rstrip(), f"{path}, line {number}")


def _cell(value: Any, where: str) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a character, such as an emoji that was cut. Remove it.") from None
    return NESTED + text if isinstance(value, list | dict) else text
