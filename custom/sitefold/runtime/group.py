"""Starting, watching and ending a site's ranks. Nothing here imports torch."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from sitefold.forking import FOR_RANKS
from sitefold.processes import Child, ProcessTree, reserve_port, users_temporary_folder
from sitefold.runtime.devices import Placement
from sitefold.runtime.nodes import Failure, FurtherNodes, NodeRanks, split_address
from sitefold.runtime.spec import BACKEND_VARIABLE, SPEC_VARIABLE, SiteSpec

LOG_NAME = "site.log"
_RANK_MODULE = "sitefold.rank"
_ECHO_SECONDS = 1.0  # for word from another node, whose failure may have caused this one's
_MALLOC_BYTES = {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 128 * 2**20}


def write_crash_report(scratch: Path, failure: Failure) -> None:
    """Called by a failing rank. The earliest words are the cause; later ones are usually its echo."""
    draft = scratch / f"draft-{os.getpid()}"
    draft.write_text(json.dumps([failure.kind, failure.detail]), "utf-8")
    draft.rename(scratch / f"failure-{time.monotonic_ns():020d}")


class RankProcesses:
    """The ranks on this machine."""

    def __init__(self, spec: SiteSpec, placement: Placement, log: Path | None) -> None:
        self._spec, self._placement, self._log = spec, placement, log
        self._tree = ProcessTree()
        self.scratch = self._tree.scratch
        self._processes: dict[int, Child] = {}

    def start(self, seats: NodeRanks, first_node: str) -> None:
        spec, placement = self._spec, self._placement
        spec_file = self.scratch / "spec.json"
        own = spec.model_copy(update={"scratch": self.scratch, "joins": seats.site})
        spec_file.write_text(own.model_dump_json(), "utf-8")
        env = {
            SPEC_VARIABLE: str(spec_file),
            BACKEND_VARIABLE: "nccl" if seats.fits_nccl else "gloo",
            "PYTHONSAFEPATH": "1",  # the working folder holds the job's files, and only custom/ may bring code
            "TMPDIR": users_temporary_folder(),  # torch.compile's cache should outlast the run
            # DeepSpeed builds its kernels with this environment's ninja, whether or not that is activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
            "OMP_NUM_THREADS": str(placement.threads),
            "MKL_NUM_THREADS": str(placement.threads),
            "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),  # as nvidia-smi numbers them
        }
        # Left alone, glibc returns a step's buffers to the system and faults them in again at the next.
        # But stage 3's gathered layers must go back, or they leave holes in the heap of the whole model's size.
        is_sharded = spec.settings.train.engine == "deepspeed" and spec.settings.deepspeed.zero_stage == 3
        sizes = _MALLOC_BYTES | ({"MALLOC_MMAP_THRESHOLD_": 2**19} if is_sharded else {})
        env |= {name: os.environ.get(name, str(size)) for name, size in sizes.items()}
        # torchrun would only add a process and seconds of imports. These are its variables.
        env |= {"MASTER_ADDR": first_node, "MASTER_PORT": str(seats.port)}
        env |= {"WORLD_SIZE": str(seats.world_size), "LOCAL_WORLD_SIZE": str(placement.ranks)}
        env["GROUP_RANK"] = str(seats.first_rank // placement.ranks)
        if seats.world_size == placement.ranks:  # one node listens on loopback only
            env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        processes = {}
        for local, rank in enumerate(range(seats.first_rank, seats.first_rank + placement.ranks)):
            env |= {"RANK": str(rank), "LOCAL_RANK": str(local)}
            env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.seen_by(local))
            processes[rank] = self._tree.start_module(FOR_RANKS, [_RANK_MODULE], self._log, env, spec.work_folder)
        self._processes = processes  # at once: another thread may be looking

    @property
    def finished(self) -> bool:
        return bool(self._processes) and all(process.poll() is not None for process in self._processes.values())

    def failure(self) -> Failure | None:
        """Why the ranks cannot go on, as soon as any one of them has failed."""
        failed = {rank: status for rank, process in self._processes.items() if (status := process.poll())}
        if not failed:
            return None
        for rank, status in failed.items():
            if status < 0:
                hint = " It may have run out of memory." if -status == signal.SIGKILL else ""
                return Failure("crashed", f"Rank {rank} was ended by {signal.Signals(-status).name}.{hint}")
        if words := sorted(self.scratch.glob("failure-*")):
            return Failure(*json.loads(words[0].read_text("utf-8")))
        return Failure("crashed", "Rank {} exited with status {}.".format(*next(iter(failed.items()))))

    def close(self) -> None:
        self._tree.close()


class RankGroup(ExitStack):
    """All of a site's ranks, as its first node sees them."""

    def __init__(
        self, spec: SiteSpec, placement: Placement, log: Path | None, prepare: Callable[[Path], None] | None = None
    ) -> None:
        """`prepare` gets the scratch folder before any rank starts, since a forked one may look there at once."""
        super().__init__()
        train = spec.settings.train
        self._others: FurtherNodes | None = None
        with ExitStack() as stack:
            port = stack.enter_context(reserve_port()).getsockname()[1]
            self._own = stack.enter_context(closing(RankProcesses(spec, placement, log)))
            self.scratch = self._own.scratch
            if prepare:
                prepare(self.scratch)
            if train.rendezvous and train.nodes > 1:
                start = partial(self._own.start, first_node=split_address(train.rendezvous)[0])
                self._others = FurtherNodes(train.rendezvous, train.nodes, placement, port, start, spec.site)
                stack.callback(self._others.close)
            else:
                seats = NodeRanks(port=port, first_rank=0, world_size=placement.ranks, fits_nccl=placement.fits_nccl)
                self._own.start(seats, "127.0.0.1")
            self.enter_context(stack.pop_all())

    @property
    def finished(self) -> bool:
        others = self._others
        return self._own.finished and (not others or others.finished or bool(others.failure))

    def failure(self) -> Failure | None:
        """Why the ranks cannot go on, as soon as any one of them has failed."""
        own = self._own.failure()
        if not self._others:
            return own
        if own and not self._others.failure:
            time.sleep(_ECHO_SECONDS)
        # Either may be the echo of the other, and the machines' clocks cannot say which.
        found = [failure for failure in (self._others.failure, own) if failure]
        found = [failure for failure in found if failure.kind != "crashed"][:1] or found
        return Failure(found[0].kind, "\n".join(failure.detail.rstrip() for failure in found)) if found else None
