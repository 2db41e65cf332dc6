"""What NVFlare's Slurm launcher tells the nodes of a site. It imports no NVFlare, so that a node starts at once."""

import os
from pathlib import Path
from typing import Literal

from sitefold.errors import InputError
from sitefold.files import replacing
from sitefold.runtime.devices import Allocation

_STATE_FILE = "sitefold_first_node.txt"  # in the job's app folder, which the launcher needs all nodes to share


def started_by_slurm_launcher() -> bool:
    return os.environ.get("NVFLARE_SLURM_CHILD_PROCESS") == "1"


def launchers_allocation() -> Allocation | None:
    """None for a site of one node."""
    env = os.environ
    if int(env.get("NVFL_NNODES", 1)) > 1:
        address = f"{env['NVFL_MASTER_ADDR']}:{env['NVFL_MASTER_PORT']}"
        return Allocation(int(env["NVFL_NNODES"]), int(env["NVFL_NODE_RANK"]), address)
    if started_by_slurm_launcher() and int(env.get("SLURM_JOB_NUM_NODES", 1)) > 1:
        raise InputError(
            f"The job asks Slurm for {env['SLURM_JOB_NUM_NODES']} nodes, and nothing runs on any but the first. "
            'Add "additional_node_command": "sitefold node" beside "nodes" in its meta.json.'
        )
    return None


def tell_further_nodes(app: Path, state: Literal["running", "over"]) -> None:
    """Slurm keeps the allocation until every node has left, and a node cannot tell an end from a restart."""
    if "NVFL_NNODES" in os.environ:
        with replacing(app / _STATE_FILE) as scratch:
            scratch.write_text(state, "utf-8")


def state_of_first_node(app: Path) -> str | None:
    try:
        return (app / _STATE_FILE).read_text("utf-8")
    except OSError:  # not yet written, or replaced under an NFS client
        return None
