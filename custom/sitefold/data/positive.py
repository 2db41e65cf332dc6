"""The positive class: the one that sensitivity and its kin are about."""

import json
from collections.abc import Sequence

from sitefold.data.names import name_key, some_of
from sitefold.errors import InputError
from sitefold.protocol.rules import Rules

_YES, _NO = ("1", "yes", "y", "true", "t", "positive"), ("0", "no", "n", "false", "f", "negative")


def positive_class(classes: Sequence[str] | None, declared: str | None, rules: Rules = Rules()) -> int | None:
    """Its index, or None where it is not known. Unnamed classes are 0 and 1."""
    keys = list(map(_key, names := classes or ("0", "1")))
    if declared is None and not rules.examines_training:
        return 1
    if declared is None:
        return keys.index("1") if sorted(keys) == ["0", "1"] else None
    if len(keys) != 2 or keys.count(_key(declared)) != 1:
        cure = "Name one of them" if len(keys) == 2 else "It is for two classes: remove it"
        raise InputError(f"data.positive is {declared!r}, and the classes are {some_of([*map(repr, names)])}. {cure}.")
    return keys.index(_key(declared))


def describe_positive(classes: Sequence[str] | None, positive: int | None) -> str:
    """For two classes."""
    if positive is not None:
        return f"The positive class is {(classes or '01')[positive]}."
    choices = " or ".join(json.dumps(name, ensure_ascii=False) for name in classes or ["CLASS"])
    return f"For sensitivity, specificity, F1 and the curves, name the positive class: data.positive = {choices}."


def _key(name: str) -> str:
    key = name_key(name)
    return "1" if key in _YES else "0" if key in _NO else key
