"""A JSON file that a user wrote."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.settings.limits import parsed, read_text, shortened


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
