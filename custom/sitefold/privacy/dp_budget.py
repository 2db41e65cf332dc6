"""A site's privacy budget, for one run or all together, kept on disk."""

from bisect import bisect_right
from collections import Counter
from pathlib import Path
from typing import Any

from sitefold.config.schema import Privacy, Require
from sitefold.errors import Refused, StateError
from sitefold.metrics.score import Score
from sitefold.privacy.accounting import History, epsilon_of, noise_for, renyi_epsilon
from sitefold.privacy.records import adding_to, read_entries
from sitefold.protocol.messages import Spent

Entries = list[dict[str, Any]]


class Ledger:
    """Steps are charged before they are taken, so nothing that happens to a round later can leave one uncounted."""

    def __init__(self, file: Path, lineage: str, privacy: Privacy, require: Require, rate: float, planned: int) -> None:
        self._file, self._lineage, self._privacy, self._require, self.rate = file, lineage, privacy, require, rate
        entries = _read(file)
        own = self._own(entries)
        self.noise = own[0]["noise_multiplier"] if own else noise_for(privacy.epsilon, privacy.delta, rate, planned)
        self._entry = {"lineage": lineage, "noise_multiplier": self.noise, "sample_rate": rate}
        self._entry |= {"accountant": own[0].get("accountant", "rdp") if own else "prv"}
        most = require.max_epsilon
        if not own and most and (total := _cost([*entries, self._entry | {"steps": planned}], require.delta)) > most:
            raise Refused(
                f"This site's [require] refuses the job: it would bring epsilon to {total:.3g} of {most:g}, as earlier "
                f"runs have spent {total_spent(file, require):.3g}. They are in {file}."
            )

    def charge(self, wanted: int, run: str, round_number: int, has_trained: bool) -> int:
        """How many of these steps the budget covers. They are then on disk."""
        with adding_to(self._file) as (entries, new):
            if has_trained and not self._own(entries):
                raise StateError(
                    f"{self._file} has lost this run's earlier rounds. Restore it: the budget hangs on it."
                )

            def exceeds(steps: int) -> bool:
                return self._exceeds([*entries, self._entry | {"steps": steps}])

            if steps := bisect_right(range(1, wanted), False, key=exceeds) if exceeds(wanted) else wanted:
                new.append(self._entry | {"run": run, "round": round_number, "steps": steps})
        return steps

    def charge_score(self, steps: int, run: str, model: str, score: Score) -> Score:
        """The score that was sent of this model before, or else this one if the budget covers it."""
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
        is_over = _cost(self._own(entries), self._privacy.delta) > self._privacy.epsilon
        return is_over or bool((most := self._require.max_epsilon) and _cost(entries, self._require.delta) > most)


def total_spent(file: Path, require: Require) -> float:
    return _cost(_read(file), require.delta)


def is_of_an_earlier_release(file: Path, lineage: str) -> bool:
    """Whether the run began when rows were counted, by Rényi's accountant. The server's word would not do."""
    return any(entry.get("lineage") == lineage and "accountant" not in entry for entry in _read(file))


def _read(file: Path) -> Entries:
    try:
        _history(entries := read_entries(file))
    except (KeyError, TypeError, ValueError):
        raise StateError(f"{file} is damaged. It records what this site has given away: restore it.") from None
    return entries


def _cost(entries: Entries, delta: float) -> float:
    """Runs that Rényi's accountant began keep its price, so that a tighter one wins nothing back."""
    whole, earlier = _history(entries), _history([entry for entry in entries if entry.get("accountant") != "prv"])
    since = 0.0 if whole == earlier else max(0.0, epsilon_of(whole, delta) - epsilon_of(earlier, delta))
    return min(renyi_epsilon(earlier, delta) + since, renyi_epsilon(whole, delta))


def _history(entries: Entries) -> History:
    """A run's patient is trained on or scored, never both. So the run costs the larger number of steps of the two."""
    trained, scored, total = Counter[Any](), Counter[Any](), Counter[Any]()
    for one in entries:
        kind = float(one["noise_multiplier"]), float(one["sample_rate"])
        (scored if "scored" in one else trained)[one.get("lineage"), kind] += int(one["steps"])
    for (_, kind), steps in (trained | scored).items():
        total[kind] += steps
    return tuple((noise, rate, steps) for (noise, rate), steps in total.items())
