"""What steps of DP-SGD cost, by Opacus's Rényi accountant. Its costs add up, over runs of any settings too."""

import warnings
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from opacus.accountants.utils import get_noise_multiplier

from sitefold.errors import InputError

Steps = tuple[float, float, int]  # the noise multiplier, the sample rate, and how many
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 80, 128, 256, 512, 1024]  # the large ones serve a small epsilon

warnings.filterwarnings("ignore", "Optimal order is the")  # the bound is then loose, and still true


@cache
def _one_step(noise: float, rate: float) -> NDArray[np.float64]:
    return compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS)


def epsilon_of(history: Iterable[Steps], delta: float) -> float:
    if not (costs := [_one_step(noise, rate) * steps for noise, rate, steps in history if steps]):
        return 0.0
    return max(0.0, float(get_privacy_spent(orders=_ORDERS, rdp=sum(costs), delta=delta)[0]))


@cache
def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least multiplier, within a thousandth, that keeps these steps to the budget."""
    target = {"target_epsilon": epsilon, "target_delta": delta, "epsilon_tolerance": epsilon / 1000}
    try:
        return get_noise_multiplier(**target, sample_rate=rate, steps=steps, accountant="rdp", alphas=_ORDERS)
    except ValueError:
        raise InputError(f"No noise keeps {steps:,} steps within privacy.epsilon = {epsilon:g}. Raise it.") from None
