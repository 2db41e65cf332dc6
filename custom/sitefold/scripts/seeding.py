"""The global generators at the start of a round: seeded so that a run repeats, or from a secret."""

import random
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from sitefold.data.sample_seeds import globals_restored
from sitefold.ranks import Ranks

_WORDS = 624  # of a Mersenne Twister's state
_FIRST_WORD = 3  # in the state of torch's, as 64-bit numbers: the seed, two counts in one, and a position come before
ALIKE = (0, 0, 0, 0)


def draws_private_noise() -> bool:
    """Opacus takes its noise from torch's global generator."""
    return "opacus" in sys.modules


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    with globals_restored(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


def own_streams(ranks: Ranks) -> list[int]:
    """Collective. For torch, the device, `random` and NumPy: the first rank that now draws what this one does."""
    with generators_restored(ranks.device):
        drawn = [torch.rand(4).tolist(), torch.rand(4, device=ranks.device).tolist(), random.random(), np.random.rand()]
    return [everyone.index(own) for own, everyone in zip(drawn, zip(*ranks.gather(drawn), strict=True), strict=True)]


def seed_publicly(seed: int, streams: Sequence[int]) -> None:
    setters: list[Callable[..., object]] = [torch.manual_seed, torch.cuda.manual_seed_all, random.seed, np.random.seed]
    for set_seed, stream in zip(setters, streams, strict=True):
        set_seed((seed + stream) % 2**32)


def seed_secretly(ranks: Ranks, streams: Sequence[int] = ALIKE) -> None:
    """Collective. Left alone, the script's own seed would stand."""
    secret = ranks.broadcast(secrets.randbits(256))
    for_torch, for_device, for_random, for_numpy = (
        np.random.SeedSequence(secret, spawn_key=key).generate_state(_WORDS) for key in enumerate(streams)
    )
    random.seed(for_random.tobytes())
    np.random.seed(for_numpy)
    torch.manual_seed(int.from_bytes(for_device[:2].tobytes()))
    # The CPU's generator takes only 32 bits of a seed, few enough to search. Nothing public sets more.
    state = torch.get_rng_state()
    state.view(torch.int64)[_FIRST_WORD : _FIRST_WORD + _WORDS] = torch.from_numpy(for_torch.astype(np.int64))
    torch.set_rng_state(state)
