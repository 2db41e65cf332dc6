"""Starts a site's ranks, keeps them running from task to task, and answers for them when they crash or hang.

The agent and the first rank talk over a private socket: each message is a JSON header, then raw arrays.
"""

import errno
import json
import os
import queue
import shutil
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sitefold.config.engines import ENGINES
from sitefold.errors import RunError
from sitefold.files import make_private_folder, open_private
from sitefold.forking import FOR_RANKS
from sitefold.processes import WORTH_RELEASING, Child, ProcessTree, release_freed, reserve_port, users_temporary_folder
from sitefold.protocol.messages import Instruction, Reply
from sitefold.runtime.devices import Placement
from sitefold.runtime.nodes import Failure, FurtherNodes, NodeRanks, split_address
from sitefold.runtime.spec import BACKEND_VARIABLE, SPEC_VARIABLE, SiteSpec

LOG_NAME = "site.log"
_ECHO_SECONDS = 1.0  # for word from another node, whose failure may have caused this one's
_MALLOC_BYTES = {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 128 * 2**20}
_LOOK_EVERY = 0.1
EXIT_GRACE = 20.0  # for what a user's script does after its last round
Arrays = dict[str, np.ndarray]
SOCKET_NAME = "agent.sock"
_LENGTH = struct.Struct("!Q")


def write_crash_report(scratch: Path, failure: Failure) -> None:
    """Record why this rank fails. The earliest report is the cause; later ones usually follow from it."""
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

    def start(self, node: NodeRanks, first_node: str) -> None:
        spec, placement = self._spec, self._placement
        spec_file = self.scratch / "spec.json"
        own = spec.model_copy(update={"scratch": self.scratch, "joins": node.site})
        spec_file.write_text(own.model_dump_json(), "utf-8")
        env = {
            SPEC_VARIABLE: str(spec_file),
            BACKEND_VARIABLE: "nccl" if node.fits_nccl else "gloo",
            "PYTHONSAFEPATH": "1",  # the working folder holds the job's files, and only custom/ may bring code
            "TMPDIR": users_temporary_folder(),  # torch.compile's cache should outlast the run
            # DeepSpeed builds its kernels with this environment's ninja, whether or not that is activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
            "OMP_NUM_THREADS": str(placement.threads),
            "MKL_NUM_THREADS": str(placement.threads),
            "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),  # as nvidia-smi numbers them
        }
        # Left alone, glibc returns a step's buffers to the system and faults them in again at the next.
        # But a sharded model's gathered layers must go back, or they leave holes in the heap of the whole model's size.
        is_sharded = ENGINES[spec.settings.train.engine].shards_parameters(spec.settings)
        sizes = _MALLOC_BYTES | ({"MALLOC_MMAP_THRESHOLD_": 2**19} if is_sharded else {})
        env |= {name: os.environ.get(name, str(size)) for name, size in sizes.items()}
        # torchrun would only add a process and seconds of imports. These are its variables.
        env |= {"MASTER_ADDR": first_node, "MASTER_PORT": str(node.port)}
        env |= {"WORLD_SIZE": str(node.world_size), "LOCAL_WORLD_SIZE": str(placement.ranks)}
        env["GROUP_RANK"] = str(node.first_rank // placement.ranks)
        if node.world_size == placement.ranks:  # one node listens on loopback only
            env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo"
        processes = {}
        for local, rank in enumerate(range(node.first_rank, node.first_rank + placement.ranks)):
            env |= {"RANK": str(rank), "LOCAL_RANK": str(local)}
            env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.seen_by(local))
            processes[rank] = self._tree.start_module(FOR_RANKS, ["sitefold.rank"], self._log, env, spec.work_folder)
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
        if reports := sorted(self.scratch.glob("failure-*")):
            return Failure(*json.loads(reports[0].read_text("utf-8")))
        return Failure("crashed", f"Rank {min(failed)} exited with status {failed[min(failed)]}.")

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
                node = NodeRanks(port=port, first_rank=0, world_size=placement.ranks, fits_nccl=placement.fits_nccl)
                self._own.start(node, "127.0.0.1")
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


def send_message(connection: socket.socket, fields: Mapping[str, Any], arrays: Arrays) -> None:
    """Send fields and arrays. It empties `arrays` as it goes, so that both ends hold a large model only once."""
    shapes = {key: [array.dtype.str, array.shape] for key, array in arrays.items()}
    header = json.dumps([fields, shapes]).encode()
    connection.sendall(_LENGTH.pack(len(header)) + header)
    sent = 0
    for key in shapes:
        sent += arrays[key].nbytes
        connection.sendall(np.ascontiguousarray(arrays.pop(key)).reshape(-1).view(np.uint8).data)
        if sent >= WORTH_RELEASING:
            sent = 0
            release_freed()


def receive_message(connection: socket.socket) -> tuple[dict[str, Any], Arrays]:
    """The next message's fields and arrays. Raises EOFError when the other side has gone."""
    (length,) = _LENGTH.unpack(_read(connection, np.empty(_LENGTH.size, np.uint8)).tobytes())
    fields, shapes = json.loads(_read(connection, np.empty(length, np.uint8)).tobytes())
    return fields, {key: _read(connection, np.empty(shape, dtype)) for key, (dtype, shape) in shapes.items()}


def _read(connection: socket.socket, array: np.ndarray) -> np.ndarray:
    rest = array.reshape(-1).view(np.uint8).data
    while len(rest):
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return array


def failure_file(folder: Path, round_number: int) -> Path:
    """Where a site keeps the details of a failed round."""
    return folder / "errors" / f"round-{round_number}.txt"


def record_failure(folder: Path, task: Instruction, failure: Failure) -> Reply:
    """Write a failure's detail to the site's own folder, and return a reply that holds only its kind."""
    with suppress(OSError, RunError):
        path = failure_file(folder, task.round)
        make_private_folder(path.parent)
        with open_private(path, "w") as file:
            print(failure.detail.rstrip(), file=file)
    write_to_log(folder, f"round {task.round} failed ({failure.kind}): {failure.detail}")
    return Reply(round=task.round, error="disk" if disk_is_full(folder, failure.detail) else failure.kind)


def disk_is_full(folder: Path, detail: str) -> bool:
    """Whether an error's text says so, or no room is left: a rank may have found none for its crash report."""
    with suppress(OSError):
        if min(shutil.disk_usage(place).free for place in (folder, tempfile.gettempdir())) < 2**16:
            return True
    return any(os.strerror(number) in detail for number in (errno.ENOSPC, errno.EDQUOT))


def write_to_log(folder: Path, text: str) -> None:
    """Add a line to the site's own log, if that can be written."""
    with suppress(OSError), open_private(folder / LOG_NAME, "a") as log:
        print(time.strftime("%F %T"), text, file=log)


class _RunningRanks(RankGroup):
    """The ranks and their socket. Threads do its blocking work, so that a hung rank never blocks the agent."""

    def __init__(self, spec: SiteSpec, placement: Placement) -> None:
        super().__init__(spec, placement, spec.folder / LOG_NAME, self._listen)
        self.outbox: queue.SimpleQueue[tuple[dict[str, Any], Arrays] | None] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[tuple[dict[str, Any], Arrays]] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()

    def _listen(self, scratch: Path) -> None:
        self._listener = socket.create_server(str(scratch / SOCKET_NAME), family=socket.AF_UNIX)

    def _write(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as connection:
            threading.Thread(target=self._read, args=[connection], daemon=True).start()
            while message := self.outbox.get():
                send_message(connection, *message)

    def _read(self, connection: socket.socket) -> None:
        with suppress(OSError, EOFError):
            while True:
                self.replies.put(receive_message(connection))

    def close(self) -> None:
        super().close()
        self.outbox.put(None)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Supervisor:
    """Gives tasks to a site's ranks, and starts them again after a failure."""

    def __init__(self, spec: SiteSpec, placement: Placement) -> None:
        self._spec, self._placement = spec, placement
        self._ranks = _RunningRanks(spec, placement)
        self._has_answered = False

    def perform(
        self, task: Instruction, arrays: Arrays, on_log: Callable[[dict[str, Any]], None]
    ) -> tuple[dict[str, Any], Arrays] | Failure:
        """The ranks' reply. After a failure they are started afresh, ready for the next round."""
        if self._has_answered and self._ranks.failure():
            self._restart()  # they died between rounds, which need cost no round
        deadline = time.monotonic() + task.timeout if task.timeout is not None else float("inf")
        self._ranks.outbox.put(({"task": task.model_dump()}, arrays))
        while True:
            with suppress(queue.Empty):
                fields, result = self._ranks.replies.get(timeout=_LOOK_EVERY)
                if "reply" in fields:
                    self._has_answered = True
                    return fields["reply"], result
                on_log(fields["log"])
            if failure := self._failure(deadline):
                self._restart()
                return failure

    def _failure(self, deadline: float) -> Failure | None:
        if failure := self._ranks.failure():
            return failure
        if self._ranks.finished and self._ranks.replies.empty():
            return Failure("crashed", "The script ended before the run did. It must loop over session.rounds().")
        if time.monotonic() > deadline:
            return Failure("timeout", "The ranks passed the task's deadline, and were ended.")
        return None

    def _restart(self) -> None:
        self._ranks.close()
        self._ranks = _RunningRanks(self._spec, self._placement)
        self._has_answered = False

    def close(self) -> None:
        train = self._spec.settings.train
        if self._has_answered and (train.script or train.nodes > 1):  # other ranks have nothing left to do
            self._ranks.outbox.put(({"task": None}, {}))
            deadline = time.monotonic() + EXIT_GRACE
            while not self._ranks.finished and time.monotonic() < deadline:
                time.sleep(_LOOK_EVERY)
        self._ranks.close()
