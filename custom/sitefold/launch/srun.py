"""`sitefold train` under Slurm's `srun`: each task is a node if it has one to itself, and otherwise a rank."""

import os
import re

from sitefold.runtime.devices import Allocation
from sitefold.runtime.spec import BACKEND_VARIABLE

_PORTS = range(20000, 29400)  # below those of NVFlare's launcher, and those that the system gives out


def _tasks_and_nodes() -> tuple[int, int]:
    """A batch script has SLURM_NTASKS too, but no step. A shell from `srun --pty` is one task, whatever its step."""
    if "SLURM_PTY_PORT" in os.environ:
        return 1, 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


def tasks_as_nodes() -> Allocation | None:
    tasks, nodes = _tasks_and_nodes()
    if not tasks == nodes > 1:
        return None
    return Allocation(nodes, int(os.environ["SLURM_NODEID"]), ":".join(_first_node()))


def adopt_tasks_as_ranks() -> None:
    """Set torchrun's variables from Slurm's."""
    env, (tasks, nodes) = os.environ, _tasks_and_nodes()
    if tasks == nodes:
        return
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # such as 4(x2),3
    on_each = [count for count, times in groups for _ in range(int(times or 1))]
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=str(tasks))
    env["LOCAL_WORLD_SIZE"] = max(on_each, key=int)  # the same everywhere, so that all nodes choose one backend
    env["MASTER_ADDR"], env["MASTER_PORT"] = _first_node()
    env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK", "1"))
    if "SLURM_GPUS_PER_TASK" in env:  # each rank sees only its own GPU, and would think that all share it
        env[BACKEND_VARIABLE] = "nccl"


def _first_node() -> tuple[str, str]:
    env = os.environ
    host = re.sub(r"\[(\d+)[^]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]  # such as gpu[07-09],big1
    port = _PORTS[(int(env["SLURM_JOB_ID"]) * 97 + int(env["SLURM_STEP_ID"])) % len(_PORTS)]
    return env.get("MASTER_ADDR", host), env.get("MASTER_PORT", str(port))
