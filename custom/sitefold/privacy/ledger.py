"""A site's privacy budget, for one run or all together, by Opacus's Rényi accountant, whose costs add up."""

import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from opacus.accountants.utils import get_noise_multiplier

from sitefold.errors import InputError, Refused, StateError
from sitefold.messages import Spent
from sitefold.privacy.records import adding_to, read_entries
from sitefold.settings.schema import Privacy, Require

Steps = tuple[float, float, int]  # the noise multiplier, the sample rate, and how many
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 80, 128, 256, 512, 1024]  # the large ones serve a small epsilon

warnings.filterwarnings("ignore", "Optimal order is the")  # the bound is then loose, and still true
Entries = list[dict[str, Any]]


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


class Ledger:
    """Steps are charged before they are taken, so nothing that happens to a round later can leave one uncounted."""

    def __init__(self, file: Path, lineage: str, privacy: Privacy, require: Require, rate: float, planned: int) -> None:
        self._file, self._lineage, self._privacy, self._require, self.rate = file, lineage, privacy, require, rate
        entries = read_entries(file)
        own = self._own(entries)
        self.noise = own[0][0] if own else noise_for(privacy.epsilon, privacy.delta, rate, planned)
        most = require.max_epsilon
        if not own and most and (total := self._with(_steps(entries, file), planned, require.delta)) > most:
            raise Refused(
                f"This site's [require] refuses the job: it would bring epsilon to {total:.3g} of {most:g}, as earlier "
                f"runs have spent {total_spent(file, require):.3g}. They are in {file}."
            )

    def charge(self, wanted: int, run: str, round_number: int, has_trained: bool) -> int:
        """How many of these steps the budget covers. They are then on disk."""
        with adding_to(self._file) as (entries, new):
            own, everything, most = self._own(entries), _steps(entries, self._file), self._require.max_epsilon
            if has_trained and not own:
                raise StateError(
                    f"{self._file} has lost this run's earlier rounds. Restore it: the budget hangs on it."
                )

            def exceeds(steps: int) -> bool:
                is_over = self._with(own, steps, self._privacy.delta) > self._privacy.epsilon
                return is_over or bool(most and self._with(everything, steps, self._require.delta) > most)

            if steps := bisect_right(range(1, wanted + 1), False, key=exceeds):
                cost = {"noise_multiplier": self.noise, "sample_rate": self.rate, "steps": steps}
                new.append({"lineage": self._lineage, "run": run, "round": round_number, **cost})
        return steps

    def spent(self) -> Spent:
        own, delta = self._own(read_entries(self._file)), self._privacy.delta
        cost = {"noise_multiplier": self.noise, "sample_rate": self.rate, "steps": sum(steps for *_, steps in own)}
        return Spent.model_validate({"epsilon": epsilon_of(own, delta), "delta": delta, **cost})

    def _own(self, entries: Entries) -> list[Steps]:
        return _steps([entry for entry in entries if entry.get("lineage") == self._lineage], self._file)

    def _with(self, history: list[Steps], steps: int, delta: float) -> float:
        """Steps of one kind are counted together, so that a whole plan costs to the bit what it was worked out to."""
        return epsilon_of(_merged([*history, (self.noise, self.rate, steps)]), delta)


def total_spent(file: Path, require: Require) -> float:
    return epsilon_of(_steps(read_entries(file), file), require.delta)


def _steps(entries: Entries, file: Path) -> list[Steps]:
    try:
        found = [(float(one["noise_multiplier"]), float(one["sample_rate"]), int(one["steps"])) for one in entries]
    except (KeyError, TypeError, ValueError):
        raise StateError(f"{file} is damaged. It records what this site has given away: restore it.") from None
    return _merged(found)


def _merged(history: list[Steps]) -> list[Steps]:
    counts = Counter[tuple[float, float]]()
    for noise, rate, steps in history:
        counts[noise, rate] += steps
    return [(*kind, steps) for kind, steps in counts.items()]
