"""What differential privacy and the secure sum both rest on: secret random numbers, and append-only records."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from sitefold.data import locked
from sitefold.errors import InputError, RunError, StateError
from sitefold.files import PRIVATE, read_json, timestamp, write_json

Entries = list[dict[str, Any]]
KEY_BYTES = 32
_UNIFORM_BITS = 52  # so that the middle of each interval is still a float64
_NOISE_AT_ONCE = 2**15  # numbers, whose bits then fit a core's cache
_CPU = torch.device("cpu")
_RECORD_FORMAT = 1


def new_key() -> bytes:
    """A fresh secret from the operating system."""
    return secrets.token_bytes(KEY_BYTES)


class Keystream:
    """Random numbers from AES-256 in counter mode. torch's generator has only 32 bits of seed, and is no cipher."""

    def __init__(self, key: bytes, number: int = 0) -> None:
        counter = (number << 64).to_bytes(16)  # so that one key's streams of different numbers never overlap
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()

    def words(self, count: int, dtype: DTypeLike) -> NDArray:
        kind = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self._cipher.update(bytes(count * kind.itemsize)), kind)

    def uniform(self, count: int) -> Tensor:
        """Uniform random numbers, strictly between 0 and 1."""
        return torch.from_numpy(((self.words(count, np.uint64) >> (64 - _UNIFORM_BITS)) + 0.5) / 2**_UNIFORM_BITS)

    def normal(self, shape: torch.Size, device: torch.device = _CPU) -> Tensor:
        """Gaussian noise in float64. The host only runs the cipher, and the device turns its bits into numbers.

        Each is a sum of two draws: one alone has so few values in its tails that it shows.
        """
        noise = torch.empty(shape, dtype=torch.float64, device=device)
        for piece in noise.view(-1).split(_NOISE_AT_ONCE):
            # Odd numbers, so that they lie strictly between -1 and 1, and evenly about 0.
            odd = self._words_on(device, 2 * len(piece)).bitwise_right_shift_(63 - _UNIFORM_BITS).bitwise_or_(1)
            first, second = odd.double().mul_(2.0**-_UNIFORM_BITS).erfinv_().view(2, -1)  # each of variance 1/2
            torch.add(first, second, out=piece)
        return noise

    def _words_on(self, device: torch.device, count: int) -> Tensor:
        """Random int64, written straight into memory from which a GPU copies while the host goes on."""
        room = count + 2  # the cipher wants a block more than it writes
        words = torch.empty(room, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._cipher.update_into(bytes(8 * count), words.view(torch.uint8).numpy().data)
        return words[:count].to(device, non_blocking=True)

    def seed(self) -> int:
        return int(self.words(1, np.uint64)[0] >> 1)


def damaged_record(cause: str) -> StateError:
    """The error for a record that cannot be read."""
    return StateError(f"{cause}. It records what this site has given away: restore it.")


def read_entries(file: Path) -> Entries:
    """The entries of an append-only record, or none if its file does not exist yet."""
    try:
        entries = read_json(file, _RECORD_FORMAT).get("entries") if file.exists() else []
    except InputError as error:
        raise damaged_record(str(error)) from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise damaged_record(f"{file} is damaged")
    return entries


@contextmanager
def adding_to(file: Path) -> Iterator[tuple[Entries, Entries]]:
    """Lock a record, and yield its entries and a list for new ones. Those are on disk when the block ends."""
    with locked(file, "require.ledger"):
        entries, new = read_entries(file), Entries()
        yield entries, new
        if not new:
            return
        try:
            stamped = [{"time": timestamp()} | entry for entry in new]
            write_json(file, {"format": _RECORD_FORMAT, "entries": entries + stamped})
            file.chmod(PRIVATE)
            folder = os.open(file.parent, os.O_RDONLY)
            try:
                os.fsync(folder)  # or a loss of power could bring the older file back
            finally:
                os.close(folder)
        except (RunError, OSError) as error:
            raise StateError(str(error)) from None
