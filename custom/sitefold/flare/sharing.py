"""Whether a site shares its machine with the run's other sites, and with which of them it shares its GPUs.

The server's address says nothing about that: a tunnel or a proxy puts a distant server on localhost.
"""

import os
from pathlib import Path

import psutil

from sitefold.errors import InputError
from sitefold.settings.schema import Host

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def shares_host(said: Host, kit: Path, simulated: bool, in_own_poc: bool) -> tuple[bool, str]:
    """The choice, and its reason."""
    if said.shared is not None:
        return said.shared, "host.shared"
    if value := os.environ.get("SITEFOLD_SHARED_HOST"):
        if value not in ("0", "1"):
            raise InputError(f"SITEFOLD_SHARED_HOST is {value!r}. Use 1 if all sites share this machine, or else 0.")
        return value == "1", "SITEFOLD_SHARED_HOST"
    if simulated:
        return True, "the simulator"
    if in_own_poc or _in_nvflares_poc(kit):
        return True, "a POC"
    return False, "the default; see host.shared"


def _in_nvflares_poc(kit: Path) -> bool:
    """`nvflare poc prepare` leaves no mark in a kit. It puts these two beside PROJECT/prod_NN/SITE."""
    workspace = kit.parent.parent.parent
    project = workspace / "project.yml"
    laid_out = kit.parent.name.startswith("prod_") and (workspace / "data").is_dir() and project.is_file()
    return laid_out and b"default_host: localhost" in project.read_bytes()


def sees_same_gpus(other_kit: Path) -> bool:
    """`nvflare poc start -gpu` shows only in the sites' environments. A kit's start script leaves the process's id."""
    try:
        theirs = psutil.Process(int((other_kit / "pid.fl").read_text("utf-8"))).environ()
    except (OSError, ValueError, psutil.Error):
        return True
    return not theirs or theirs.get(_VISIBLE) == os.environ.get(_VISIBLE)
