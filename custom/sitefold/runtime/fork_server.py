"""A fork server: `python -m sitefold.runtime.fork_server MODULE...`, with a listening socket as its input.

It imports them once, and each client gets a copy of it that runs a module of the client's choice. It runs nothing
itself, so a copy holds no site's data, and no thread or GPU is lost in the fork. Linux only.
"""

import ctypes
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sitefold.forking import STARTED
from sitefold.runtime.memory import lasting_imports

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_DYING_SECONDS = 30.0


class _Request(NamedTuple):
    streams: list[int]
    command: list[str]
    env: dict[str, str]
    cwd: str


class _Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._clients: dict[int, socket.socket] = {}  # by their child's id
        self._killed: set[int] = set()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno())

    def serve(self) -> _Request:
        """It returns only in a child."""
        while True:
            watched = {client: pid for pid, client in self._clients.items() if pid not in self._killed}
            ready = select.select([self._listener, self._woken, *watched], [], [])[0]
            if self._woken in ready:
                self._woken.recv(4096)
            for client in watched.keys() & ready:  # it has nothing more to say, so it has hung up
                self._kill(watched[client])
            self._report_exits()
            if self._listener in ready and (request := self._fork()):
                return request

    def _fork(self) -> _Request | None:
        deadline = time.monotonic() + _DYING_SECONDS
        while self._killed and time.monotonic() < deadline:  # the site that had its turn may still hold the GPU
            time.sleep(0.005)
            self._report_exits()
        client, streams = self._listener.accept()[0], list[int]()
        try:
            streams = socket.recv_fds(client, 1, 3)[1]
            with client.makefile("rb") as lines:
                request = _Request(streams, **json.loads(lines.readline()))
            pid = os.fork()
        except (OSError, ValueError):  # the client died as it asked, or there is no room for a process
            client.close()
        else:
            if not pid:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (client, self._listener, self._woken, self._waker, *self._clients.values()):
                    inherited.close()
                return request
            self._clients[pid] = client
            _tell(client, STARTED)
        for stream in streams:
            os.close(stream)
        return None

    def _kill(self, pid: int) -> None:
        self._killed.add(pid)
        for kill in (os.kill, os.killpg):  # a new child has no group yet
            with suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)

    def _report_exits(self) -> None:
        for pid in list(self._clients):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._kill(pid)  # what it left behind, while no other process can have its id
                self._killed.remove(pid)
                with self._clients.pop(pid) as client:
                    _tell(client, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _tell(client: socket.socket, message: bytes) -> None:
    with suppress(OSError):
        client.sendall(message)


def _become(request: _Request, set_by_imports: dict[str, str]) -> None:
    os.setsid()
    prctl: Any = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # For `top`: the command line stays the server's.
    prctl(_PR_SET_NAME, request.command[0].rpartition(".")[2].encode())
    for number, stream in enumerate(request.streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(set_by_imports | request.env)
    asked = [str(Path(entry).absolute()) for entry in request.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    sys.argv[:], sys.path[:], tempfile.tempdir = request.command, dict.fromkeys([*asked, *sys.path]), None
    if numpy_random := sys.modules.get("numpy.random"):  # else the noise of every site's filter would be the same
        numpy_random.seed()
    sys.modules.pop(request.command[0], None)  # or runpy warns
    runpy.run_module(request.command[0], run_name="__main__", alter_sys=True)


def _can_fork() -> bool:
    devices = [file.resolve() for file in Path("/proc/self/fd").iterdir()]
    has_gpu = any(str(device).startswith(("/dev/nvidia", "/dev/dxg", "/dev/kfd")) for device in devices)
    return not has_gpu and len(list(Path("/proc/self/task").iterdir())) == 1


def main(modules: list[str]) -> None:
    listener, before = socket.socket(fileno=os.dup(0)), dict(os.environ)
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    with lasting_imports():
        for module in modules:
            importlib.import_module(module)
    if not _can_fork():
        sys.exit(f"Importing {', '.join(modules)} opened a GPU or started a thread, and neither survives a fork.")
    set_by_imports = {name: value for name, value in os.environ.items() if name not in before}
    _become(_Server(listener).serve(), set_by_imports)


if __name__ == "__main__":
    main(sys.argv[1:])
