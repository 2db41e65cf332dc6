"""Starting, watching and ending a site's ranks. Nothing here imports torch."""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sitefold.messages import ErrorKind
from sitefold.processes import ProcessTree, reserve_port, users_temporary_folder
from sitefold.site.devices import Placement
from sitefold.site.spec import SPEC_VARIABLE, SiteSpec

LOG_NAME = "site.log"
_RANK_MODULE = "sitefold.site.rank"
_MALLOC_BYTES = {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 128 * 2**20}


@dataclass(frozen=True)
class Failure:
    kind: ErrorKind  # all that the server learns
    detail: str


def leave_last_words(scratch: Path, failure: Failure) -> None:
    """Called by a failing rank. The earliest words are the cause; later ones are usually its echo."""
    draft = scratch / f"draft-{os.getpid()}"
    draft.write_text(json.dumps([failure.kind, failure.detail]), "utf-8")
    draft.rename(scratch / f"failure-{time.monotonic_ns():020d}")


class RankGroup:
    def __init__(self, spec: SiteSpec, placement: Placement, log: Path | None, node: int = 0) -> None:
        self._tree = ProcessTree()
        self.scratch = self._tree.scratch
        self._port = reserve_port()
        spec_file = self.scratch / "spec.json"
        spec_file.write_text(spec.model_copy(update={"scratch": self.scratch}).model_dump_json(), "utf-8")
        env = {
            SPEC_VARIABLE: str(spec_file),
            "PYTHONSAFEPATH": "1",  # the working folder holds the job's files, and only custom/ may bring code
            "TMPDIR": users_temporary_folder(),  # torch.compile's cache should outlast the run
            "OMP_NUM_THREADS": str(placement.threads),
            "MKL_NUM_THREADS": str(placement.threads),
            "CUDA_VISIBLE_DEVICES": ",".join(placement.gpus),
            "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),  # as nvidia-smi numbers them
        }
        # Left alone, glibc returns a step's buffers to the system and faults them in again at the next.
        env |= {name: os.environ.get(name, str(size)) for name, size in _MALLOC_BYTES.items()}
        train = spec.settings.train
        if train.rendezvous and train.nodes > 1:
            host, _, port = train.rendezvous.rpartition(":")
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={placement.ranks}"]
            nodes = [f"--nnodes={train.nodes}", f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
            self._processes = [self._tree.start([*torchrun, *nodes, "-m", _RANK_MODULE], log, env, spec.work_folder)]
            return
        # On one node, torchrun would only add a process and seconds of imports. These are its variables.
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._port.getsockname()[1])}
        env |= {"WORLD_SIZE": str(placement.ranks), "LOCAL_WORLD_SIZE": str(placement.ranks)}
        if sys.platform == "linux":
            env["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        self._processes = [
            self._tree.start(
                [sys.executable, "-m", _RANK_MODULE], log, env | {"RANK": rank, "LOCAL_RANK": rank}, spec.work_folder
            )
            for rank in map(str, range(placement.ranks))
        ]

    @property
    def finished(self) -> bool:
        return all(process.poll() is not None for process in self._processes)

    def failure(self) -> Failure | None:
        """Why the ranks cannot go on, as soon as any one of them has failed."""
        statuses = [process.poll() for process in self._processes]
        if not any(statuses):
            return None
        for rank, status in enumerate(statuses):
            if status and status < 0:
                hint = " It may have run out of memory." if -status == signal.SIGKILL else ""
                return Failure("crashed", f"Rank {rank} was ended by {signal.Signals(-status).name}.{hint}")
        if words := sorted(self.scratch.glob("failure-*")):
            return Failure(*json.loads(words[0].read_text("utf-8")))
        rank, status = next((rank, status) for rank, status in enumerate(statuses) if status)
        return Failure("crashed", f"Rank {rank} exited with status {status}.")

    def close(self) -> None:
        self._tree.close()
        self._port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
