"""Reading a user's TOML or JSON file within limits of size and depth."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sitefold.errors import InputError

MOST_BYTES = 2_000_000
MOST_LEVELS = 32
MOST_DIGITS = 40
MOST_CHARACTERS = 1_000
# Each of these multiplies processes or memory before the first step, by a setting's last name.
MOST_OF = {
    **dict.fromkeys(("sites", "ranks", "nodes", "threads", "workers"), 10_000),
    **dict.fromkeys(("image_size", "accumulation"), 100_000),
    "outputs": 10_000_000,
}
_MOST_OF_ANY_OTHER = 10**18  # torch and NumPy count in 64 bits
_TOO_LARGE = f"is past the limit of {MOST_BYTES // 10**6} MB. It should hold settings, not data."
_TOO_DEEP = f"is nested past the limit of {MOST_LEVELS} levels. Check its brackets and dotted keys."
_TOO_MANY_DIGITS = f"has a number past the limit of {MOST_DIGITS} digits. Correct it."
_LONG_DOTTED_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MOST_LEVELS}}}""")


def read_text(path: Path, cure: str = "") -> str:
    """A user's TOML or JSON file."""
    try:
        if path.exists() and not path.is_file():  # a pipe would block, and a device may never end
            raise InputError(f"{path} is a folder, a pipe or a device. It should be a plain file.")
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} {_TOO_LARGE}")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {cure}".rstrip()) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parsed(parse: Callable[[str], Any], text: str, source: str) -> Any:
    """What a parser of TOML or JSON makes of the text. Its own error for bad syntax is left to the caller."""
    try:
        if _LONG_DOTTED_KEY.search(text):  # tomllib would take quadratic time and memory
            raise RecursionError
        check_values(values := parse(text), source)
    except RecursionError:
        raise InputError(f"{source} {_TOO_DEEP}") from None
    except ValueError as error:  # a plain one is Python's own limit on an integer's digits
        raise InputError(f"{source} {_TOO_MANY_DIGITS}") if type(error) is ValueError else error from None
    return values


def check_values(values: Any, source: str) -> None:
    """After parsing, and for values that come from Python: what passes can be walked by recursion, and printed."""
    waiting, size = [(values, 0)], 0
    while waiting:
        value, level = waiting.pop()
        size += 1 + len(value) if isinstance(value, str) else 1
        if size > MOST_BYTES:
            raise InputError(f"{source} {_TOO_LARGE}")
        if isinstance(value, int) and abs(value) >= 10**MOST_DIGITS:
            raise InputError(f"{source} {_TOO_MANY_DIGITS}")
        if isinstance(value, dict | list | tuple):
            if level >= MOST_LEVELS:
                raise InputError(f"{source} {_TOO_DEEP}")
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(item, level + 1) for item in inner]


def check_settings(table: Mapping[str, Any], source: str, prefix: str = "") -> None:
    """The texts and counts in a table that fits the schema."""
    for name, value in table.items():
        key = prefix + shortened(name)
        most = MOST_OF.get(name, _MOST_OF_ANY_OTHER)
        if isinstance(value, int) and value > most and name != "seed":
            raise InputError(f"{source}: `{key}` is {value:,}, and the limit is {most:,}. Lower it.")
        texts = [name, *(value if isinstance(value, list) else [value])]
        if any(isinstance(text, str) and len(text) > MOST_CHARACTERS for text in texts):
            raise InputError(f"{source}: `{key}` has a text past the limit of {MOST_CHARACTERS:,} characters.")
        if isinstance(value, dict):
            check_settings(value, source, f"{key}.")


def shortened(text: str, most: int = 120) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-(most // 2) :]}"


def shown(value: Any) -> str:
    return shortened(repr(value) if isinstance(value, str) else reprlib.repr(value))


def read_json_object(path: Path, cure: str = "", repeats_allowed: bool = False) -> dict[str, Any]:
    """`cure` is for a file that cannot be opened."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(section := dict(pairs)) < len(pairs) and not repeats_allowed:
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f'{path} has the key "{shortened(key)}" twice in one object. Keep one.')
        return section

    text = read_text(path, cure)
    try:
        content = parsed(partial(json.loads, object_pairs_hook=without_repeats), text, str(path))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. "
            "It should be plain JSON, with no comments and no comma before a closing bracket."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold one JSON object: {{...}}.")
    return content
