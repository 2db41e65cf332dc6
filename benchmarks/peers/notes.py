"""What a peer's sites did in each round. Both peers exit with 0 after losing a site, which would look like speed."""

import json
import time
from itertools import pairwise
from pathlib import Path

from peers.plan import Plan


def note_training(plan: Plan, number: int) -> None:
    _append(plan, "trained", number, [time.time()])


def note_score(plan: Plan, number: int, counts: list[int]) -> None:
    """Of the global model after round `number`."""
    _append(plan, "scored", number, counts)


def round_seconds(plan: Plan) -> list[float]:
    """From the second round on: the first is mixed up with the start."""
    ends = [max(moment for (moment,) in _read(plan, "trained", number)) for number in range(1, plan.rounds + 1)]
    return [end - start for start, end in pairwise(ends)]


def accuracies(plan: Plan) -> list[float]:
    """After each round but the last."""
    counts = [_read(plan, "scored", number) for number in range(1, plan.rounds)]
    return [sum(right for right, _ in sites) / sum(samples for _, samples in sites) for sites in counts]


def _append(plan: Plan, kind: str, number: int, values: list[int] | list[float]) -> None:
    with Path(plan.out, f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps([number, *values]) + "\n")


def _read(plan: Plan, kind: str, number: int) -> list[list[float]]:
    lines = map(json.loads, Path(plan.out, f"{kind}.jsonl").read_text().splitlines())
    sites = [values for noted, *values in lines if noted == number]
    if len(sites) != plan.sites:
        raise RuntimeError(f"{len(sites)} of {plan.sites} sites {kind} in round {number}")
    return sites
