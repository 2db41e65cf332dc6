"""The fork servers of a simulated run: one that has imported NVFlare, and one that has imported torch.

The simulator starts a site's worker again for every task, and kills all that descends from it. So these belong to a
process that lasts as long as the run, and they end with it.
"""

import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from sitefold.processes import ProcessTree, users_temporary_folder
from sitefold.settings.job import Job
from sitefold.warm_start.client import FOLDER_VARIABLE, FOR_FLARE, FOR_RANKS

_FLARE_MODULES = [
    "sitefold.flare.executor",
    "sitefold.flare.agent",
    "sitefold.flare.quick_simulator",
    "nvflare.fuel.f3.drivers.aio_http_driver",  # each process loads every driver, whichever it uses
    "nvflare.fuel.f3.drivers.aio_grpc_driver",
]
# A pool of threads would not survive a fork. MKL makes none unasked, and tells a rank how many it would allow.
_THREADS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "4096"}


def start_fork_servers(
    job: Job, tree: ProcessTree, env: Mapping[str, str] | None = None, log: Path | None = None
) -> dict[str, str]:
    """The variable that leads to them. They can be asked at once, and answer when they are ready."""
    if sys.platform != "linux":
        return {}
    env = {**(env or {}), "TMPDIR": users_temporary_folder(), **_THREADS}
    for name, modules in ((FOR_FLARE, _FLARE_MODULES), (FOR_RANKS, modules_for_ranks(job))):
        with socket.create_server(str(tree.scratch / name), family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-P", "-m", "sitefold.warm_start.server", *modules]
            tree.start(command, log, env, stdin=listener.fileno())
    return {FOLDER_VARIABLE: str(tree.scratch)}


def modules_for_ranks(job: Job) -> list[str]:
    """The slow imports that this job's ranks would make, of those that leave the GPU alone."""
    model, train, modules = job.settings.model, job.settings.train, ["sitefold.site.rank"]
    code = b"".join(file.read_bytes() for file in job.code.glob("*.py"))
    if b"torchvision" in code or model.name.startswith(("torchvision:", "timm:")):
        return [*modules, "torchvision"]
    # DDP, DeepSpeed, torch.optim and transformers all import the compiler, whether or not they use it.
    is_bare = train.ranks == 1 and train.engine == "ddp" and not (train.script or train.compile)
    if is_bare and not (job.settings.privacy or model.name.startswith("hf:")):
        return modules
    return [*modules, "torch._dynamo"]
