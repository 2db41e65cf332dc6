"""The privacy budget: the ε of noisy steps by Opacus's accountants, and a site's ledger of what it has spent."""

import math
import warnings
from bisect import bisect_right
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from scipy.optimize import brentq

from sitefold.config.schema import Privacy, Require
from sitefold.errors import InputError, Refused, StateError
from sitefold.metrics.score import Score
from sitefold.privacy.primitives import Entries, adding_to, damaged_record, read_entries
from sitefold.protocol.messages import Spent
from sitefold.runs.migrate import upgrade_ledger

_History = tuple[tuple[float, float, int], ...]  # the noise multiplier, the sample rate, and how many steps
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 80, 128, 256, 512, 1024]  # the large ones serve a small epsilon
_MOST_NOISE = 1e6

warnings.filterwarnings("ignore", "Optimal order is the")  # the bound is then loose, and still true


@cache
def _renyi_per_step(noise: float, rate: float) -> NDArray[np.float64]:
    return compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS)


def _renyi_epsilon(history: _History, delta: float) -> float:
    costs = [_renyi_per_step(noise, rate) * steps for noise, rate, steps in history]
    return max(0.0, float(get_privacy_spent(orders=_ORDERS, rdp=sum(costs), delta=delta)[0])) if costs else 0.0


@cache
def epsilon_of(history: _History, delta: float) -> float:
    """The ε of these steps: the PRV accountant's bound, or Rényi's where that is lower or the PRV's grid too large."""
    renyi, accountant = _renyi_epsilon(history, delta), PRVAccountant()
    if not 0 < renyi < 50 or not 1e-10 <= delta <= 0.01 or (renyi + 4) ** 2 * sum(one[2] for one in history) > 1e7:
        return renyi
    accountant.history = list(history)
    with np.errstate(divide="ignore"):  # at a sample rate of 1
        return min(renyi, max(0.0, float(accountant.get_epsilon(delta))))


@cache
def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least noise multiplier, within a thousandth, that keeps these steps to the budget."""

    def excess(log_noise: float) -> float:
        return math.log(epsilon_of(((math.exp(log_noise), rate, steps),), delta) / epsilon + 1e-9)

    if _renyi_epsilon(((_MOST_NOISE, 1.0, steps),), delta) > epsilon:
        raise InputError(f"No noise keeps {steps:,} steps within privacy.epsilon = {epsilon:g}. Raise it.")
    near = math.log(0.5 + 4 * rate * steps**0.5 / epsilon)  # a guess, since far more noise is slow to account for
    stride = 0.5 if excess(near) > 0 else -0.5
    while excess(near) * excess(near + stride) > 0:
        near += stride
    return math.exp(brentq(excess, near, near + stride, xtol=2e-4) + 4e-4)


class Ledger:
    """One run's account in a site's ledger. Steps are charged before they are taken, so none can go uncounted."""

    def __init__(self, file: Path, lineage: str, privacy: Privacy, require: Require, rate: float, planned: int) -> None:
        self._file, self._lineage, self._privacy, self._require, self.rate = file, lineage, privacy, require, rate
        entries = _read(file)
        own = self._own(entries)
        self.noise = own[0]["noise_multiplier"] if own else noise_for(privacy.epsilon, privacy.delta, rate, planned)
        self._entry = {"lineage": lineage, "noise_multiplier": self.noise, "sample_rate": rate}
        self._entry |= {"accountant": own[0]["accountant"] if own else "prv"}
        most = require.max_epsilon
        if not own and most and (total := _cost([*entries, self._entry | {"steps": planned}], require.delta)) > most:
            raise Refused(
                f"This site's [require] refuses the job: it would bring epsilon to {total:.3g} of {most:g}, as earlier "
                f"runs have spent {total_spent(file, require):.3g}. They are in {file}."
            )

    def charge(self, wanted: int, run: str, round_number: int, has_trained: bool) -> int:
        """Charge as many of the wanted steps as the budget covers, and return their number."""
        with adding_to(self._file) as (entries, new):
            if has_trained and not self._own(entries):
                raise StateError(f"{self._file} has lost this run's earlier rounds, and so its budget. Restore it.")

            def exceeds(steps: int) -> bool:
                return self._exceeds([*entries, self._entry | {"steps": steps}])

            steps = bisect_right(range(1, wanted), False, key=exceeds) if exceeds(wanted) else wanted
            if steps:
                new.append(self._entry | {"run": run, "round": round_number, "steps": steps})
        return steps

    def charge_score(self, steps: int, run: str, model: str, score: Score) -> Score:
        """Charge for a noised score and return it, if the budget covers it. A model scored before keeps its score."""
        with adding_to(self._file) as (entries, new):
            if sent := [entry for entry in self._own(entries) if entry.get("scored") == model]:
                return Score.model_validate(sent[0]["score"])
            entry = self._entry | {"run": run, "steps": steps, "scored": model}
            if self._exceeds([*entries, entry]):
                return Score()
            new.append(entry | {"score": score.model_dump(exclude_defaults=True)})
        return score

    def spent(self, unit: str) -> Spent:
        own, delta = self._own(_read(self._file)), self._privacy.delta
        spent = {"epsilon": _cost(own, delta), "delta": delta, "steps": sum(steps for *_, steps in _history(own))}
        return Spent.model_validate(self._entry | spent | {"unit": unit})

    def _own(self, entries: Entries) -> Entries:
        return [entry for entry in entries if entry.get("lineage") == self._lineage]

    def _exceeds(self, entries: Entries) -> bool:
        entries = upgrade_ledger(entries)
        if _cost(self._own(entries), self._privacy.delta) > self._privacy.epsilon:
            return True
        return _cost(entries, self._require.delta) > self._require.max_epsilon if self._require.max_epsilon else False


def total_spent(file: Path, require: Require) -> float:
    """The ε of all runs in a ledger together."""
    return _cost(_read(file), require.delta)


def counts_rows(file: Path, lineage: str) -> bool:
    """Whether the run draws rows, not patients, as those under Rényi's accountant do. The ledger decides."""
    return any(entry.get("lineage") == lineage and entry["accountant"] == "rdp" for entry in _read(file))


def _read(file: Path) -> Entries:
    entries = upgrade_ledger(read_entries(file))
    try:
        _history(entries)
    except (KeyError, TypeError, ValueError):
        raise damaged_record(f"{file} is damaged") from None
    return entries


def _cost(entries: Entries, delta: float) -> float:
    """The ε of these entries. Runs that Rényi's accountant began keep its price, so a tighter one wins nothing back."""
    whole, earlier = _history(entries), _history([entry for entry in entries if entry["accountant"] != "prv"])
    since = 0.0 if whole == earlier else max(0.0, epsilon_of(whole, delta) - epsilon_of(earlier, delta))
    return min(_renyi_epsilon(earlier, delta) + since, _renyi_epsilon(whole, delta))


def _history(entries: Entries) -> _History:
    """A run's patient is trained on or scored, never both. So the run costs the larger number of steps of the two."""
    trained, scored, total = Counter[Any](), Counter[Any](), Counter[Any]()
    for one in entries:
        kind = float(one["noise_multiplier"]), float(one["sample_rate"])
        (scored if "scored" in one else trained)[one.get("lineage"), kind] += int(one["steps"])
    for (_, kind), steps in (trained | scored).items():
        total[kind] += steps
    return tuple((noise, rate, steps) for (noise, rate), steps in total.items())
