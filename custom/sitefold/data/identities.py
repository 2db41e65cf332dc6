"""What tells a sample from all others, wherever it stands in its list. Stored runs rely on these numbers."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Identities = NDArray[np.int64]


def of_names(names: Iterable[str]) -> Identities:
    """Equal names give equal identities, in any Unicode form: a copy to or from macOS changes that."""
    encoded = (unicodedata.normalize("NFC", name).encode("utf-8", "surrogatepass") for name in names)
    return np.fromiter(map(_number, encoded), np.int64)


def of_contents(contents: Iterable[bytes]) -> Identities:
    """Copies are numbered, or data with few distinct rows would lose whole patterns to the hold-out."""
    copies: Counter[int] = Counter()
    names = []
    for number in map(_number, contents):
        copies[number] += 1
        names.append(f"{number} {copies[number]}")
    return of_names(names)


def _number(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
