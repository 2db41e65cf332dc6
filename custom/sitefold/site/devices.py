"""Sharing one host's GPUs and cores among its sites and their ranks, without importing torch."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sitefold.errors import InputError
from sitefold.settings.schema import Train

CPU_RANKS = 2


@dataclass(frozen=True)
class Placement:
    ranks: int  # on this node
    gpus: list[str]
    threads: int  # for each rank

    def describe(self) -> str:
        where = f"GPU {', '.join(self.gpus)}" if self.gpus else "the CPU"
        return f"{self.ranks} rank{'s' * (self.ranks > 1)} on {where}, {self.threads} thread(s) each"


def visible_gpus() -> list[str]:
    if shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
        installed = sum(line.startswith("GPU ") for line in listing.splitlines())
    else:
        installed = len(list(Path("/dev").glob("nvidia[0-9]*")))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not installed:
        return [str(index) for index in range(installed)]
    return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def place(train: Train, gpus: list[str], cores: int, slot: int = 0, host_sites: int = 1) -> Placement:
    """The place of the `slot`-th of `host_sites` sites.

    It counts the host's sites, not those running at this moment: a CPU result's bits depend on the thread count.
    """
    if train.device == "cpu":
        gpus = []
    if not gpus and (train.device == "cuda" or train.backend == "nccl"):
        raise InputError('The settings ask for a GPU, and none is visible. Use "auto" for train.device and backend.')
    fair_share = max(1, len(gpus) // host_sites)
    ranks = (fair_share if gpus else CPU_RANKS) if train.ranks == "auto" else train.ranks
    own = [gpus[(slot * fair_share + rank) % len(gpus)] for rank in range(min(ranks, len(gpus)))]
    if train.backend == "nccl" and ranks > len(own):
        raise InputError(f'NCCL needs a GPU for each of {ranks} ranks. Use fewer, or train.backend = "auto".')
    return Placement(ranks, own, train.threads or max(1, cores // (host_sites * ranks)))
