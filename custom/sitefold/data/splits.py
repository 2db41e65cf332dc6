"""The sites' shares of one data set. Pure functions of labels and a seed."""

import numpy as np
from numpy.typing import NDArray

from sitefold.errors import InputError

Indices = NDArray[np.int64]

SMALLEST_DIRICHLET_SHARE = 10
_DIRICHLET_DRAWS = 1000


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
