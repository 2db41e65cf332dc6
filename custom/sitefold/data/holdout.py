"""Which samples are trained on and which are scored: `data.holdout`, `data.validation` and `data.limit`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sitefold.config.schema import Data
from sitefold.data.identities import Identities
from sitefold.data.sample_seeds import sample_bits
from sitefold.data.splits import Indices
from sitefold.seeds import derive_seed

VALIDATION_SHARE = 0.15
Identify = Callable[[], Identities]  # called only where something is held out, since it may read every sample


@dataclass(frozen=True)
class Sides:
    train: Indices
    test: Indices
    notes: list[str]


def choose(
    labels: Indices, is_test: NDArray[np.bool_], data: Data, seed: int, identify: Identify | None, tell: bool = False
) -> Sides:
    """Split by the samples' identities or, with no `identify`, by position. `tell` adds a note on a hold-out."""
    train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    asked = {"holdout": None if len(test) else data.holdout, "validation": data.validation}
    fractions = {purpose: fraction for purpose, fraction in asked.items() if fraction}
    identities = identify() if identify and fractions else None
    notes = [f"There is no test data, so a seeded {data.holdout:.0%} is held out (data.holdout)."]
    notes = notes if tell and not len(test) and data.validation is None else []
    for purpose, fraction in fractions.items():
        train, test, forced = _hold_out(train, labels, identities, fraction, derive_seed(seed, purpose))
        if forced:
            notes.append(
                f"With so few samples, data.{purpose} would leave one side empty, so a sample was moved there. "
                "That choice can change when samples are added or removed."
            )
    return Sides(
        _limited(train, data.limit, derive_seed(seed, "limit", "train"), identities),
        _limited(test, data.limit, derive_seed(seed, "limit", "test"), identities),
        notes,
    )


def set_validation_aside(
    rows: Indices, labels: Indices, groups: Identities | None, seed: int
) -> tuple[Indices, Indices]:
    """Cut a site's training rows into those that it trains on and those that choose the best model."""
    return _hold_out(rows, labels, groups, VALIDATION_SHARE, derive_seed(seed, "best model"))[:2]


def _hold_out(
    rows: Indices, labels: Indices, identities: Identities | None, fraction: float, seed: int
) -> tuple[Indices, Indices, bool]:
    """`(kept, held, forced)`, by a hash of each identity. An exact share would make one's side depend on others."""
    if identities is None:
        kept, held = hold_out_by_position(labels[rows], fraction, seed)
        return rows[kept], rows[held], False
    hashes = _hashes(identities[rows], seed)
    is_held = hashes < fraction
    forced = bool(is_held.all() or not is_held.any())
    if is_held.all():
        is_held = hashes < hashes.max()
    elif forced and hashes.min() < hashes.max():
        is_held = hashes == hashes.min()
    return rows[~is_held], rows[is_held], forced and bool(is_held.any())


def hold_out_by_position(labels: Indices, fraction: float, seed: int) -> tuple[Indices, Indices]:
    """`(kept, held)`: the same fraction of each class. A class keeps a sample, unless every class has only one."""
    count = len(labels)
    rng = np.random.default_rng(seed)
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((rng.random(count), classes))
    classes = classes[order]
    place_in_class = np.arange(count) - (np.cumsum(sizes) - sizes)[classes]
    turn = (place_in_class + rng.random(len(sizes))[classes]) / sizes[classes]
    wanted = min(max(round(fraction * count), 1), count - 1)
    spare = place_in_class < sizes[classes] - 1
    if spare.any():
        turn[~spare] = np.inf
        wanted = min(wanted, int(spare.sum()))
    queue = order[np.argsort(turn, kind="stable")]
    return np.sort(queue[wanted:]), np.sort(queue[:wanted])


def _limited(rows: Indices, limit: int | None, seed: int, identities: Identities | None) -> Indices:
    """At most `limit` of the rows, sorted. By identity, a new sample takes the place of one other at most."""
    if limit is None or limit >= len(rows):
        return rows
    if identities is None:
        return np.sort(rows[np.random.default_rng(seed).permutation(len(rows))[:limit]])
    return np.sort(rows[np.argsort(_hashes(identities[rows], seed), kind="stable")[:limit]])


def _hashes(identities: Identities, seed: int) -> NDArray[np.float64]:
    """A seeded number from 0 to 1 for each identity."""
    return (sample_bits(seed, identities) >> 11) / 2.0**53
