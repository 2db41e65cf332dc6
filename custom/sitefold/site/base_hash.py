"""A script's base that does not travel is known by the hash of its tensors, since Sitefold never sees its files."""

import hashlib
from collections.abc import Callable

from sitefold.engines.base import WeightAccess
from sitefold.errors import WrongBase
from sitefold.tensors import Layout, raw_bytes

_UNUSED = ".original_module."  # peft's copy of a head that trains in its place, drawn at random


def hash_of_base(access: WeightAccess, layout: Layout) -> str | None:
    """Collective."""
    digest = hashlib.sha256()
    for key, tensor in access.read_each([key for key in sorted(layout.pinned) if _UNUSED not in key]):
        digest.update(key.encode())
        digest.update(raw_bytes(tensor))
    return digest.hexdigest() if layout.pinned else None


def check_base(wanted: str | None, own: Callable[[], str | None]) -> None:
    if wanted and own() != wanted:
        raise WrongBase(
            "The script's frozen tensors are not those that the run began with. Load the same base, in the same "
            "precision, at every site, and let every new layer train. Or give the Session send_base=True in a new run."
        )
