"""Derived seeds: every random choice has its own, so none depends on what ran before it."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same on every machine for the same parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
