"""Random numbers that belong to a sample, whichever batch, rank or worker it lands in."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from sitefold.data.splits import Indices

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def sample_bits(seed: int, rows: Indices) -> NDArray[np.uint64]:
    """64 random bits for each row: that row's number in the SplitMix64 sequence of the scrambled seed."""
    return _scramble((rows.astype(np.uint64) + 1) * _GOLDEN + _scramble(np.array([seed % 2**64], np.uint64)))


def _scramble(bits: NDArray) -> NDArray:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def seed_globals(seed: int) -> None:
    """Seed the generators that users' code draws from on the CPU."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def globals_restored() -> Iterator[None]:
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
