"""From TOML text and `--set` flags to validated settings, with errors that say what to type instead."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sitefold.config import limits
from sitefold.config.limits import shortened, shown
from sitefold.config.schema import EXCLUSIVE_TRAIN_KEYS, PrivateFile, Settings, SiteSection
from sitefold.errors import InputError

Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)
_MOST_PROBLEMS = 10


def read_toml(path: Path) -> Table:
    text = limits.read_text(path)
    try:
        return limits.parsed(tomllib.loads, text, str(path))
    except tomllib.TOMLDecodeError as error:
        hint = " Put a path with backslashes in 'single quotes'." if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {shortened(str(error))}.{hint}") from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else a plain string."""
    key, equals, value = text.partition("=")
    if not equals or not (key := key.strip()):
        raise InputError(f"--set {shortened(text)}: write it as KEY=VALUE, for example --set train.lr=0.05.")
    try:
        return key, limits.parsed(tomllib.loads, f"value = {value}", f"--set {shortened(key)}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def nest(dotted: Mapping[str, Any]) -> Table:
    limits.check_values(dict(dotted), "--set")
    table: Table = {}
    for key, value in dotted.items():
        if not isinstance(key, str):
            raise InputError(f'A setting\'s key should be text, such as "train.lr", not {shown(key)}.')
        for part in reversed(key.split(".", limits.MOST_LEVELS)):
            value = {part: value}
        _lay_on(table, value)
    limits.check_values(table, "--set")
    return table


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def overlay(below: Table, above: Table) -> Table:
    """`above` wins. It also displaces another way to say the same thing, as `steps` does `epochs`."""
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
    try:
        settings = schema.model_validate(table)
    except ValidationError as error:
        problems = [_explain(detail, schema) for detail in error.errors(include_url=False)[:_MOST_PROBLEMS]]
        if error.error_count() > _MOST_PROBLEMS:
            problems.append(f"and {error.error_count() - _MOST_PROBLEMS:,} more.")
        raise InputError("\n".join(f"{source}: {problem}" for problem in problems)) from None
    limits.check_settings(table, source)
    return settings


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


_USUAL_NAMES = {"learning_rate": "lr", "num_rounds": "rounds", "num_clients": "sites", "clients": "sites"}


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


def as_table(settings: Settings | SiteSection | PrivateFile) -> Table:
    """Only what somebody set, so that a later layer can tell a choice from a default."""
    return settings.model_dump(exclude_unset=True, exclude_none=True)
