"""From TOML text and `--set` flags to validated settings, with errors that say what to type instead."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sitefold.errors import InputError
from sitefold.settings.schema import EXCLUSIVE_TRAIN_KEYS, PrivateFile, Settings, SiteSection

Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " Put a path with backslashes in 'single quotes'." if "\\" in path.read_text("utf-8-sig") else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else a plain string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {text}: write it as KEY=VALUE, for example --set train.lr=0.05.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value


def nest(dotted: Mapping[str, Any]) -> Table:
    table: Table = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        table = overlay(table, value)
    return table


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def overlay(below: Table, above: Table) -> Table:
    """`above` wins. It also displaces another way to say the same thing, as `steps` does `epochs`."""
    merged = dict(below)
    for pair in EXCLUSIVE_TRAIN_KEYS:
        if any(key in above for key in pair):
            merged = {key: value for key, value in merged.items() if key not in pair}
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = overlay(merged[key], value) if both_tables else value
    return merged


def validate(schema: type[S], table: Table, source: str) -> S:
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problems = [_explain(detail, schema) for detail in error.errors()]
        raise InputError("\n".join(f"{source}: {problem}" for problem in problems)) from None


def _explain(detail: ErrorDetails, schema: type[BaseModel]) -> str:
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] == "extra_forbidden":
        return f"unknown key `{key}`. The nearest valid key is `{_nearest(key, schema)}`."
    if key == "format":
        return f"format = {detail['input']!r} is newer than this Sitefold. Upgrade Sitefold."
    if detail["type"] == "model_type":
        return f"`{key}` should be a section, [{key}], not {detail['input']!r}."
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(detail["input"], dict) and detail["type"] == "value_error":
        return f"in [{key}], {message}."
    return f"`{key}` is {detail['input']!r}, but {message[0].lower()}{message[1:]}."


_USUAL_NAMES = {"learning_rate": "lr", "num_rounds": "rounds", "num_clients": "sites", "clients": "sites"}


def _nearest(key: str, schema: type[BaseModel]) -> str:
    parts = key.split(".")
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
        if isinstance(field.default, BaseModel):
            yield from (f"{name}.{inner}" for inner in _keys(type(field.default)))


def as_table(settings: Settings | SiteSection | PrivateFile) -> Table:
    """Only what somebody set, so that a later layer can tell a choice from a default."""
    return settings.model_dump(exclude_unset=True, exclude_none=True)
