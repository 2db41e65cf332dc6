"""A file's rows as a language model's documents: texts, pairs or chats."""

import json
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.names import column_key, some_of
from sitefold.data.tables.reader import read_table
from sitefold.data.tables.sheets import PastLimit, check_file, check_shape, read_utf8, text_lines
from sitefold.data.tables.table import Table
from sitefold.errors import InputError

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
NESTED = "\0"  # before the JSON of a list or an object, so that no string is taken for one
_MOST_KEYS = 1000
_MOST_ARRAY_BYTES = 2**29  # it is parsed at once
_ONE_A_LINE = "Write one whole object, {...}, on each line"
Chat = list[dict[str, Any]]
_CHAT_KEY = "messages"
_ARGUMENTS = ("tools", "documents", "enable_thinking", "chat_template_kwargs")
_A_CHAT = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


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


class Document(NamedTuple):
    text: str  # for a chat, its JSON
    prompt: str | None = None  # it comes first, and is not learned
    chat: Chat | None = None
    arguments: dict[str, Any] | None = None  # of the chat's template


def open_texts(path: Path, data: Data, to_learn: bool = True) -> Table:
    if _is_json(path):
        return read_json_lines(path, set(map(column_key, _targets(data) * to_learn)), data)
    others = (data.completion, *_targets(data), data.group) * to_learn
    expected = tuple(name for name in (data.prompt or data.text or "text", *others) if name)
    return read_table(path, expected, data, every_row=not to_learn)


def read_documents(table: Table, data: Data) -> list[Document]:
    prompt, name = _columns_of(table, data)
    texts = _filled(table, name, "data.completion" if prompt else "data.text")
    if prompt:
        prompts = _filled(table, prompt, "data.prompt")
        return list(map(Document, _plain(table, name, texts), _plain(table, prompt, prompts)))
    documents = _texts_or_chats(table, name, texts, data)
    for row, document in enumerate(documents):
        if document.chat and not any(turn["role"] == "assistant" for turn in document.chat):
            raise InputError(f'{table.where(row)} has no turn of the role "assistant" to learn. Add one, or delete it.')
    return documents


def read_prompts(table: Table, data: Data) -> dict[int, Document]:
    """By row, where it has a text to classify or to complete. A chat's last turn is left out if it is an answer."""
    name = data.prompt or data.text or next(filter(table.find, (_CHAT_KEY, "prompt") * (not data.target)), "text")
    if not table.find(name):
        name = table.columns[0] if len(table.columns) == 1 else next(filter(table.find, ("prompt", "text")), name)
    texts = _cells(table, name, "data.prompt" if data.prompt else "data.text")
    rows = [row for row, text in enumerate(texts) if text.strip() not in ("", f"{NESTED}[]")]
    documents = _texts_or_chats(table.take(rows), name, [texts[row] for row in rows], data)
    for document in documents:
        if document.chat and document.chat[-1]["role"] == "assistant":
            document.chat.pop()
    return {row: document for row, document in zip(rows, documents, strict=True) if document.chat != []}


def other_columns(table: Table, data: Data) -> list[str]:
    """Those that the model is neither shown nor taught, but for columns of sentences, which name no patient."""
    used = (*_columns_of(table, data), *_targets(data), *_ARGUMENTS, "split")
    others = sorted(set(table.columns) - {table.find(name) for name in used if name})
    return [name for name in others if not table.text(name).str.contains(r"(?s)\s.*\s.*[.?!]$").all()]


def _targets(data: Data) -> list[str]:
    return [data.target] if isinstance(data.target, str) else data.target or []


def _columns_of(table: Table, data: Data) -> tuple[str | None, str]:
    """That of the prompt, if there is one, and that of the text. Unless the job names them, the usual ones."""
    if named := data.completion or data.text:
        return data.prompt, named
    usual = [(None, "text")] + [(None, _CHAT_KEY), ("prompt", "completion")] * (not data.target)
    found = [(prompt, text) for prompt, text in usual if table.find(text) and table.find(prompt or text)]
    if len(found) != 1:
        raise InputError(
            f"{table.path} has {some_of([name[:40] for name in table.columns], 12)}. Name the one with the text in "
            "data.text" + ", or two in data.prompt and data.completion" * (not data.target) + "."
        )
    return found[0]


def _cells(table: Table, name: str, setting: str) -> list[str]:
    """JSON's strings stay as they are. In a table, outer spaces are the file's layout."""
    column = table.require(name, setting)
    return (table.verbatim(column) if _is_json(table.path) else table.as_written(column)).to_list()


def _filled(table: Table, name: str, setting: str) -> list[str]:
    cells = _cells(table, name, setting)
    if empty := [row for row, cell in enumerate(cells) if not cell.strip()]:
        raise InputError(
            f"{table.where(empty[0])}: {table.find(name)!r} is missing or empty"
            f"{f' (the first of {len(empty):,} such rows)' * (len(empty) > 1)}. Fill it in, or delete the row."
        )
    return cells


def _plain(table: Table, name: str, texts: list[str]) -> list[str]:
    if (row := next((row for row, text in enumerate(texts) if text.startswith(NESTED)), None)) is not None:
        raise InputError(
            f"{table.where(row)}: {name!r} is not text, but a list or an object. Write it as one string, or put a "
            f"whole chat under `{_CHAT_KEY}`."
        )
    return texts


def _is_json(path: Path) -> bool:
    return path.name.lower().endswith(JSON_ENDINGS)


def _texts_or_chats(table: Table, name: str, texts: list[str], data: Data) -> list[Document]:
    if data.target or not (name.casefold() == _CHAT_KEY or all(text.startswith(f"{NESTED}[") for text in texts)):
        return list(map(Document, _plain(table, name, texts)))
    keys = filter(table.find, _ARGUMENTS if rules_of(data).whole_inputs else ())
    given, documents = {key: _cells(table, key, "") for key in keys}, []
    for row, text in enumerate(texts):
        where, cells = table.where(row), {key: cells[row].removeprefix(NESTED) for key, cells in given.items()}
        arguments = {key: parsed(cell, f"{where}: {key!r}", "Correct it") for key, cell in cells.items() if cell}
        if not isinstance(more := arguments.pop("chat_template_kwargs", {}), dict):
            raise InputError(f'{where}: chat_template_kwargs is no object. Write it as {{"name": value}}.')
        documents.append(Document(text, None, _chat(text, where), arguments | more))
    return documents


def _chat(text: str, where: str) -> Chat:
    turns = parsed(text.removeprefix(NESTED), f"{where}: the chat", _A_CHAT)
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise InputError(f"{where}: the chat is not a list of turns. {_A_CHAT}.")
    turns = [{key.casefold(): value for key, value in turn.items()} for turn in turns]
    for number, turn in enumerate(turns, 1):
        if turn.get("content") is None and str(turn.get("role")).strip().casefold() == "assistant":
            turn["content"] = ""  # beside tool calls, or left for `predict` to write
        if not all(isinstance(turn.get(key), str) for key in ("role", "content")):
            raise InputError(f"{where}: turn {number} has no text as its role or its content. {_A_CHAT}.")
        turn["role"] = turn["role"].strip().casefold()
    return turns
