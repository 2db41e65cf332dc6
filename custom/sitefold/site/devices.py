"""Sharing one host's GPUs and cores among its sites and their ranks, without importing torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from sitefold.errors import InputError
from sitefold.settings.schema import Train
from sitefold.site.gpus import is_mig, visible_gpus

CPU_RANKS = 2


@dataclass(frozen=True)
class Placement:
    ranks: int  # on this node
    gpus: list[str]
    threads: int  # for each rank

    @property
    def fits_nccl(self) -> bool:
        return len(self.gpus) == self.ranks and not any(map(is_mig, self.gpus))

    def seen_by(self, rank: int) -> list[str]:
        """A process can use only one MIG instance, and takes the first that it sees."""
        return [self.gpus[rank % len(self.gpus)]] if any(map(is_mig, self.gpus)) else self.gpus

    def describe(self) -> str:
        where = f"GPU {', '.join(self.gpus)}" if self.gpus else "the CPU"
        return f"{self.ranks} rank{'s' * (self.ranks > 1)} on {where}, {self.threads} thread(s) each"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def place_here(trains: Sequence[Train], slot: int = 0, host_sites: int | None = None) -> Placement:
    return place(trains, [] if trains[slot].device == "cpu" else visible_gpus(), usable_cores(), slot, host_sites)


def place(
    trains: Sequence[Train], gpus: list[str], cores: int, slot: int = 0, host_sites: int | None = None
) -> Placement:
    """The place of the `slot`-th of the sites that see these GPUs. `host_sites`, if more, share the cores.

    It counts the host's sites, not those running at this moment: a CPU result's bits depend on the thread count.
    """
    train = trains[slot]
    if train.device == "cpu":
        gpus = []
    if not gpus and (train.device == "cuda" or train.backend == "nccl"):
        raise InputError('The settings ask for a GPU, and none is visible. Use "auto" for train.device and backend.')
    counts = _gpu_counts(trains, len(gpus))
    ranks = (counts[slot] or CPU_RANKS) if train.ranks == "auto" else train.ranks
    # Each site starts where the one before it stopped, so no GPU is used twice while another is free.
    own = [gpus[(sum(counts[:slot]) + rank) % len(gpus)] for rank in range(counts[slot])]
    if train.backend == "nccl" and ranks > len(own):
        raise InputError(f'NCCL needs a GPU for each of {ranks} ranks. Use fewer, or train.backend = "auto".')
    if train.backend == "nccl" and ranks * train.nodes > 1 and any(map(is_mig, own)):
        raise InputError('NCCL cannot span MIG instances. Use one rank, or train.backend = "auto".')
    return Placement(ranks, own, train.threads or max(1, cores // ((host_sites or len(trains)) * ranks)))


def _gpu_counts(trains: Sequence[Train], gpus: int) -> list[int]:
    """`auto` is an equal share, or less where other sites ask for more than theirs."""
    asked = [0 if train.device == "cpu" else train.ranks for train in trains]
    left = gpus - sum(ranks for ranks in asked if ranks != "auto")
    share = max(1, min(gpus // len(trains), left // max(1, asked.count("auto"))))
    return [min(gpus, share if ranks == "auto" else ranks) for ranks in asked]
