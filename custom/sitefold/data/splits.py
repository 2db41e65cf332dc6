"""Which samples go where: hold-outs, limits and the sites' shares. Pure functions of labels and a seed."""

import numpy as np
from numpy.typing import NDArray

from sitefold.errors import InputError
from sitefold.seeds import derive_seed
from sitefold.settings.schema import Data

Indices = NDArray[np.int64]

SMALLEST_DIRICHLET_SHARE = 10
_DIRICHLET_DRAWS = 1000


def sample(count: int, limit: int | None, seed: int) -> Indices:
    """At most `limit` of `count` indices, sorted."""
    if limit is None or limit >= count:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).permutation(count)[:limit])


def hold_out(labels: Indices, fraction: float, seed: int) -> tuple[Indices, Indices]:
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


def choose(labels: Indices, is_test: NDArray[np.bool_], data: Data, seed: int) -> tuple[Indices, Indices]:
    """The samples to train on and to score on, after `data.holdout`, `data.validation` and `data.limit`."""
    train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    for purpose, fraction in (("holdout", None if len(test) else data.holdout), ("validation", data.validation)):
        if fraction is not None:
            kept, held = hold_out(labels[train], fraction, derive_seed(seed, purpose))
            train, test = train[kept], train[held]
    return (
        train[sample(len(train), data.limit, derive_seed(seed, "limit", "train"))],
        test[sample(len(test), data.limit, derive_seed(seed, "limit", "test"))],
    )


def iid_shares(count: int, sites: int, seed: int) -> list[Indices]:
    """Shares whose sizes differ by one at most."""
    return [np.sort(share) for share in np.array_split(np.random.default_rng(seed).permutation(count), sites)]


def dirichlet_shares(
    train_labels: Indices, test_labels: Indices, sites: int, alpha: float, seed: int
) -> tuple[list[Indices], list[Indices]]:
    """Training and test shares with one class mix, skewed as in NIID-Bench (Li et al., arXiv 2102.02079)."""
    rng = np.random.default_rng(seed)
    classes, sizes = np.unique(train_labels, return_counts=True)
    # Tiny data cannot give each site ten samples and be skewed too.
    smallest = max(1, min(SMALLEST_DIRICHLET_SHARE, len(train_labels) // (2 * sites)))
    for _ in range(_DIRICHLET_DRAWS):
        counts = _draw_counts(sizes, sites, alpha, rng)
        if counts.sum(axis=0).min() >= smallest:
            break
    else:
        raise InputError(
            f"A Dirichlet split with alpha = {alpha} cannot give each of {sites} sites {smallest} or more of "
            f"{len(train_labels):,} training samples. Raise data.alpha or data.limit, or use fewer sites."
        )
    mix = dict(zip(classes.tolist(), counts, strict=True))
    return _deal(train_labels, mix, sites, rng), _deal(test_labels, mix, sites, rng)


def _draw_counts(sizes: Indices, sites: int, alpha: float, rng: np.random.Generator) -> Indices:
    """How many samples of each class (rows) each site (columns) gets."""
    counts = np.zeros((len(sizes), sites), np.int64)
    held = np.zeros(sites, np.int64)
    even_share = sizes.sum() / sites
    for row, size in zip(counts, sizes, strict=True):
        # Drawing over the open sites alone is the same law as zeroing the full ones, and cannot give 0/0.
        open_sites = np.flatnonzero(held < even_share)
        row[open_sites] = _apportion(size, rng.dirichlet(np.full(len(open_sites), alpha)))
        held += row
    return counts


def _apportion(count: int, weights: NDArray) -> Indices:
    running = np.cumsum(weights)
    return np.diff(np.rint(running / running[-1] * count).astype(np.int64), prepend=0)


def _deal(labels: Indices, mix: dict[int, Indices], sites: int, rng: np.random.Generator) -> list[Indices]:
    order = np.lexsort((rng.random(len(labels)), labels))
    owner = np.empty(len(labels), np.int64)
    for label, start, size in zip(*np.unique(labels[order], return_index=True, return_counts=True), strict=True):
        counts = _apportion(size, mix.get(label, np.ones(sites)))
        owner[order[start : start + size]] = np.repeat(np.arange(sites), counts)
    return [np.flatnonzero(owner == site) for site in range(sites)]
