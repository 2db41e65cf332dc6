"""Shamir's secret sharing, over the prime field of 2^521 - 1. `cryptography` has none."""

import secrets
from collections.abc import Mapping

_PRIME = 2**521 - 1
SHARE_BYTES = 66


def split(secret: bytes, needed: int, count: int) -> list[bytes]:
    """The shares for the places 1 to `count`. Fewer than `needed` of them say nothing of the secret."""
    coefficients = [int.from_bytes(secret), *(secrets.randbelow(_PRIME) for _ in range(needed - 1))]
    values = (sum(one * x**power for power, one in enumerate(coefficients)) % _PRIME for x in range(1, count + 1))
    return [value.to_bytes(SHARE_BYTES) for value in values]


def join(shares: Mapping[int, bytes], length: int) -> bytes:
    """From shares by their places. Wrong or too few shares give other bytes, so the caller checks the result."""
    secret = 0
    for x, share in shares.items():
        term = int.from_bytes(share)
        for other in shares.keys() - {x}:
            term = term * other * pow(other - x, -1, _PRIME) % _PRIME
        secret += term
    return (secret % _PRIME).to_bytes(SHARE_BYTES)[-length:]
