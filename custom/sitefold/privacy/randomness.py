"""Numbers that nobody can predict without the key. torch's generator has only 32 bits of seed, and is no cipher."""

import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

KEY_BYTES = 32
_BITS = 52  # of a uniform number, so that its middle is still a float64
_BLOCK = 16


def new_key() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


class Keystream:
    """AES-256 in counter mode. One key's streams of different numbers never overlap."""

    def __init__(self, key: bytes, number: int = 0) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR((number << 64).to_bytes(_BLOCK))).encryptor()

    def words(self, count: int, dtype: DTypeLike) -> NDArray:
        kind = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self._cipher.update(bytes(count * kind.itemsize)), kind)

    def uniform(self, count: int) -> Tensor:
        """Strictly between 0 and 1."""
        return torch.from_numpy(((self.words(count, np.uint64) >> (64 - _BITS)) + 0.5) / 2**_BITS)

    def normal(self, shape: torch.Size) -> Tensor:
        """In float64. A sum of two, since the values that one can take are few enough in its tails to tell it by."""
        pairs = torch.special.ndtri(self.uniform(2 * shape.numel()))
        return (pairs.view(2, -1).sum(0) / 2**0.5).view(shape)

    def seed(self) -> int:
        return int(self.words(1, np.uint64)[0] >> 1)
