"""Reading a user's TOML, JSON and `--set` flags within limits of size and depth; layering and validating them."""

import difflib
import json
import re
import reprlib
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sitefold.config.schema import EXCLUSIVE_TRAIN_KEYS, Settings, SiteSection
from sitefold.errors import InputError

Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)

# Each of these multiplies processes or memory before the first step, by a setting's last name.
MOST_OF = dict.fromkeys(("sites", "ranks", "nodes", "threads", "workers"), 10_000)
MOST_OF |= {"image_size": 100_000, "accumulation": 100_000, "outputs": 10_000_000}
_MOST_BYTES, _MOST_LEVELS, _MOST_DIGITS, _MOST_CHARACTERS, _MOST_PROBLEMS = 2_000_000, 32, 40, 1_000, 10
_TOO_LARGE = f"is past the limit of {_MOST_BYTES // 10**6} MB. It should hold settings, not data."
_TOO_DEEP = f"is nested past the limit of {_MOST_LEVELS} levels. Check its brackets and dotted keys."
_TOO_MANY_DIGITS = f"has a number past the limit of {_MOST_DIGITS} digits. Correct it."
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MOST_LEVELS}}}""")
_USUAL_NAMES = {"learning_rate": "lr", "num_rounds": "rounds", "num_clients": "sites", "clients": "sites"}


def read_text(path: Path, cure: str = "") -> str:
    """The text of a user's TOML or JSON file. `cure` is for a file that cannot be opened."""
    try:
        if path.exists() and not path.is_file():  # a pipe would block, and a device may never end
            raise InputError(f"{path} is a folder, a pipe or a device. It should be a plain file.")
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} {_TOO_LARGE}")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {cure}".rstrip()) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> Table:
    """The content of a user's TOML file."""
    text = read_text(path)
    try:
        return _parse(tomllib.loads, text, str(path))
    except tomllib.TOMLDecodeError as error:
        hint = " Put a path with backslashes in 'single quotes'." if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {shortened(str(error))}.{hint}") from None


def read_json_object(path: Path, cure: str = "", repeats_allowed: bool = False) -> Table:
    """The object in a user's JSON file. `cure` is for a file that cannot be opened."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> Table:
        if len(section := dict(pairs)) < len(pairs) and not repeats_allowed:
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f'{path} has the key "{shortened(key)}" twice in one object. Keep one.')
        return section

    try:
        content = _parse(partial(json.loads, object_pairs_hook=without_repeats), read_text(path, cure), str(path))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. "
            "It should be plain JSON, with no comments and no comma before a closing bracket."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold one JSON object: {{...}}.")
    return content


def parse_assignment(text: str) -> tuple[str, Any]:
    """The key and value of `--set KEY=VALUE`, where the value is TOML or else a plain string."""
    key, equals, value = text.partition("=")
    if not equals or not (key := key.strip()):
        raise InputError(f"--set {shortened(text)}: write it as KEY=VALUE, for example --set train.lr=0.05.")
    try:
        return key, _parse(tomllib.loads, f"value = {value}", f"--set {shortened(key)}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def _parse(parse: Callable[[str], Any], text: str, source: str) -> Any:
    """Parse within the limits. The parser's own error for bad syntax is left to the caller."""
    if _DEEP_KEY.search(text):  # tomllib would take quadratic time and memory
        raise InputError(f"{source} {_TOO_DEEP}")
    try:
        values = parse(text)
    except RecursionError:
        raise InputError(f"{source} {_TOO_DEEP}") from None
    except ValueError as error:  # a plain one is Python's own limit on an integer's digits
        raise InputError(f"{source} {_TOO_MANY_DIGITS}") if type(error) is ValueError else error from None
    _check_size(values, source)
    return values


def _check_size(values: Any, source: str) -> None:
    """What passes this can be walked by recursion, and printed."""
    waiting, size = [(values, 0)], 0
    while waiting:
        value, level = waiting.pop()
        size += 1 + len(value) if isinstance(value, str) else 1
        if size > _MOST_BYTES:
            raise InputError(f"{source} {_TOO_LARGE}")
        if isinstance(value, int) and abs(value) >= 10**_MOST_DIGITS:
            raise InputError(f"{source} {_TOO_MANY_DIGITS}")
        if isinstance(value, dict | list | tuple):
            if level >= _MOST_LEVELS:
                raise InputError(f"{source} {_TOO_DEEP}")
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(item, level + 1) for item in inner]


def as_table(settings: SiteSection) -> Table:
    """The settings that somebody set, so that a later layer can tell a choice from a default."""
    return settings.model_dump(exclude_unset=True, exclude_none=True)


def nest(dotted: Mapping[str, Any]) -> Table:
    """Dotted keys as nested tables."""
    _check_size(dict(dotted), "--set")
    table: Table = {}
    for key, value in dotted.items():
        if not isinstance(key, str):
            raise InputError(f'A setting\'s key should be text, such as "train.lr", not {shown(key)}.')
        for part in reversed(key.split(".", _MOST_LEVELS)):
            value = {part: value}
        _lay_on(table, value)
    _check_size(table, "--set")
    return table


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Nested tables as dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def overlay(below: Table, above: Table) -> Table:
    """Merge two layers. `above` wins, also over another way to say the same, as `steps` does over `epochs`."""
    return _lay_on(_lay_on({}, below), above)


def _lay_on(table: Table, above: Table) -> Table:
    """In place, so that many small layers cost no more than one large one. `above`'s own tables are copied."""
    for pair in EXCLUSIVE_TRAIN_KEYS:
        if any(key in above for key in pair):
            for key in pair:
                table.pop(key, None)
    for key, value in above.items():
        if isinstance(value, dict):
            value = _lay_on(table[key] if isinstance(table.get(key), dict) else {}, value)
        table[key] = value
    return table


def validate(schema: type[S], table: Table, source: str) -> S:
    """The table as settings, or an `InputError` that says what to type instead."""
    try:
        settings = schema.model_validate(table)
    except ValidationError as error:
        problems = [_explain(detail, schema) for detail in error.errors(include_url=False)[:_MOST_PROBLEMS]]
        if error.error_count() > _MOST_PROBLEMS:
            problems.append(f"and {error.error_count() - _MOST_PROBLEMS:,} more.")
        raise InputError("\n".join(f"{source}: {problem}" for problem in problems)) from None
    check_settings(table, source)
    return settings


def check_settings(table: Mapping[str, Any], source: str, prefix: str = "") -> None:
    """Refuse a count or a text that is past its limit, in a table that fits the schema."""
    for name, value in table.items():
        key, most = prefix + shortened(name), MOST_OF.get(name, 10**18)  # torch and NumPy count in 64 bits
        if isinstance(value, int) and value > most and name != "seed":
            raise InputError(f"{source}: `{key}` is {value:,}, and the limit is {most:,}. Lower it.")
        texts = [name, *(value if isinstance(value, list) else [value])]
        if any(isinstance(text, str) and len(text) > _MOST_CHARACTERS for text in texts):
            raise InputError(f"{source}: `{key}` has a text past the limit of {_MOST_CHARACTERS:,} characters.")
        if isinstance(value, dict):
            check_settings(value, source, f"{key}.")


def _explain(detail: ErrorDetails, schema: type[BaseModel]) -> str:
    key, value = shortened(".".join(map(str, detail["loc"]))), shown(detail["input"])
    if detail["type"] == "extra_forbidden":
        return f"unknown key `{key}`. The nearest valid key is `{_nearest(key, schema)}`."
    if key == "format":
        return f"format = {value} is newer than this Sitefold. Upgrade Sitefold."
    if detail["type"] == "model_type":
        return f"`{key}` should be a section, [{key}], not {value}."
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(detail["input"], dict) and detail["type"] == "value_error":
        return f"in [{key}], {message}."
    return f"`{key}` is {value}, but {message[0].lower()}{message[1:]}."


def _nearest(key: str, schema: type[BaseModel]) -> str:
    parts = key.split(".", 4)
    if schema is Settings and parts[0] == "sites" and len(parts) > 2:
        return ".".join([*parts[:2], _nearest(".".join(parts[2:]), SiteSection)])
    name = _USUAL_NAMES.get(parts[-1], parts[-1])

    def likeness(valid: str) -> float:
        *section, valid_name = valid.split(".")
        return difflib.SequenceMatcher(None, name.lower(), valid_name).ratio() + 0.15 * (section == parts[:-1])

    return max(_keys(schema), key=likeness)


def _keys(schema: type[BaseModel]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield name
        for kind in get_args(field.annotation)[:1] or [field.annotation]:  # a section may be optional
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from (f"{name}.{inner}" for inner in _keys(kind))


def shortened(text: str) -> str:
    """A text for a message, without its middle if it is long."""
    return text if len(text) <= 120 else f"{text[:60]}...{text[-60:]}"


def shown(value: Any) -> str:
    """A value's `repr` for a message, cut short if it is long."""
    return shortened(repr(value) if isinstance(value, str) else reprlib.repr(value))
