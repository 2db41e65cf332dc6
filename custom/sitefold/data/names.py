"""Names of classes and columns: when two spellings are one, which class is positive, and how messages list them."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence

from sitefold.errors import InputError
from sitefold.protocol.summaries import Rules

PARTS = {  # what people call the parts of a data set
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}
YES_OR_NO = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "positive", "present"), 1),
    **dict.fromkeys(("0", "false", "f", "no", "n", "negative", "absent"), 0),
}
_YES, _NO = ("1", "yes", "y", "true", "t", "positive"), ("0", "no", "n", "false", "f", "negative")
FEW_CATEGORIES = 10  # text with more values is a feature only if the job says so
# As pandas, spreadsheets and numpy.savetxt write a whole number. Not 1.000, which may be a thousand.
_NUMBER_AS_FLOAT = re.compile(r"-?\d{1,15}[.,]00?|-?\d([.,]\d+)?e\+0\d")


def name_key(name: str) -> str:
    """The key by which classes are compared: as `folded`, and 1.0 is 1."""
    key = folded(name)
    if _NUMBER_AS_FLOAT.fullmatch(key) and (number := float(key.replace(",", "."))).is_integer():
        return str(int(number))
    return key


def folded(name: str) -> str:
    """A name without its letter case, outer spaces and Unicode form."""
    if name.isascii():
        return name.strip().lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def column_key(name: str) -> str:
    """The key by which columns are compared. A spreadsheet's header often has a line break for a space."""
    return " ".join(folded(name).split())


def tidy(name: str) -> str:
    """A name as it is stored and shown."""
    return unicodedata.normalize("NFC", name).strip()


def spellings(names: Iterable[str]) -> dict[str, list[str]]:
    """Each class's key, in sorted order, with the ways it is written."""
    found: dict[str, list[str]] = {}
    for name in sorted(set(names)):
        found.setdefault(name_key(name), []).append(name)
    return dict(sorted(found.items()))


def class_list(names: Iterable[str]) -> list[str]:
    """One name for each class, sorted. The order of `names` makes no difference."""
    return [min(map(tidy, ways)) for ways in spellings(names).values()]


def some_of(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])


def quoted(name: str) -> str:
    """A name in quotes, as a job's file writes it."""
    return json.dumps(name, ensure_ascii=False)


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "2 sites"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def positive_class(classes: Sequence[str] | None, declared: str | None, rules: Rules = Rules()) -> int | None:
    """The index of the class that sensitivity is about, or None if it is not known. Unnamed classes are 0 and 1."""
    names = classes or ("0", "1")
    keys = list(map(_binary_key, names))
    if declared is None and not rules.examines_training:
        return 1
    if declared is None:
        return keys.index("1") if sorted(keys) == ["0", "1"] else None
    if len(keys) != 2 or keys.count(_binary_key(declared)) != 1:
        cure = "Name one of them" if len(keys) == 2 else "It is for two classes: remove it"
        raise InputError(f"data.positive is {declared!r}, and the classes are {some_of([*map(repr, names)])}. {cure}.")
    return keys.index(_binary_key(declared))


def describe_positive(classes: Sequence[str] | None, positive: int | None) -> str:
    """A sentence that says which of two classes is positive, or how to name it."""
    if positive is not None:
        return f"The positive class is {(classes or '01')[positive]}."
    choices = " or ".join(map(quoted, classes or ["CLASS"]))
    return f"For sensitivity, specificity, F1 and the curves, name the positive class: data.positive = {choices}."


def _binary_key(name: str) -> str:
    key = name_key(name)
    return "1" if key in _YES else "0" if key in _NO else key
