"""The ε of noisy steps, by Opacus's accountants, and the noise that a budget needs."""

import math
import warnings
from functools import cache

import numpy as np
from numpy.typing import NDArray
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from scipy.optimize import brentq

from sitefold.errors import InputError

History = tuple[tuple[float, float, int], ...]  # the noise multiplier, the sample rate, and how many steps
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 80, 128, 256, 512, 1024]  # the large ones serve a small epsilon
_MOST_NOISE = 1e6

warnings.filterwarnings("ignore", "Optimal order is the")  # the bound is then loose, and still true


@cache
def _one_step(noise: float, rate: float) -> NDArray[np.float64]:
    return compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS)


def renyi_epsilon(history: History, delta: float) -> float:
    costs = [_one_step(noise, rate) * steps for noise, rate, steps in history]
    return max(0.0, float(get_privacy_spent(orders=_ORDERS, rdp=sum(costs), delta=delta)[0])) if costs else 0.0


@cache
def epsilon_of(history: History, delta: float) -> float:
    """The PRV accountant's upper bound, or Rényi's where that is lower or the PRV's grid would not serve."""
    loose, accountant = renyi_epsilon(history, delta), PRVAccountant()
    if not 0 < loose < 50 or not 1e-10 <= delta <= 0.01 or (loose + 4) ** 2 * sum(one[2] for one in history) > 1e7:
        return loose
    accountant.history = list(history)
    with np.errstate(divide="ignore"):  # at a sample rate of 1
        return min(loose, max(0.0, float(accountant.get_epsilon(delta))))


@cache
def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least multiplier, within a thousandth, that keeps these steps to the budget."""

    def excess(log_noise: float) -> float:
        return math.log(epsilon_of(((math.exp(log_noise), rate, steps),), delta) / epsilon + 1e-9)

    if renyi_epsilon(((_MOST_NOISE, 1.0, steps),), delta) > epsilon:
        raise InputError(f"No noise keeps {steps:,} steps within privacy.epsilon = {epsilon:g}. Raise it.")
    near = math.log(0.5 + 4 * rate * steps**0.5 / epsilon)  # a guess, since far more noise is slow to account for
    way = 0.5 if excess(near) > 0 else -0.5
    while excess(near) * excess(near + way) > 0:
        near += way
    return math.exp(brentq(excess, near, near + way, xtol=2e-4) + 4e-4)
