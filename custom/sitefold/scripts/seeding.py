"""The global generators at the start of a round: seeded so that a run repeats, or from a secret."""

import random
import secrets
import sys

import numpy as np
import torch

from sitefold.ranks import Ranks

_WORDS = 624  # of a Mersenne Twister's state
_FIRST_WORD = 3  # in the state of torch's, as 64-bit numbers: the seed, two counts in one, and a position come before


def draws_private_noise() -> bool:
    """Opacus takes its noise from torch's global generator."""
    return "opacus" in sys.modules


def seed_publicly(seed: int) -> None:
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed % 2**32)


def seed_secretly(ranks: Ranks) -> None:
    """Collective, and the same on every rank, as the public seed is. Left alone, the script's own seed would stand."""
    secret = ranks.broadcast(secrets.randbits(256))
    words = np.random.SeedSequence(secret).generate_state(2 * _WORDS + 2)
    random.seed(secret)
    np.random.seed(words[:_WORDS])
    torch.manual_seed(int(words[-2]) << 32 | int(words[-1]))
    # The CPU's generator takes only 32 bits of a seed, few enough to search. Nothing public sets more.
    state = torch.get_rng_state()
    state.view(torch.int64)[_FIRST_WORD : _FIRST_WORD + _WORDS] = torch.from_numpy(words[_WORDS:-2].astype(np.int64))
    torch.set_rng_state(state)
