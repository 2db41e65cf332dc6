"""Fork servers: a process imports slow libraries once, and each client gets a copy of it that runs a module.

`python -m sitefold.forking MODULE...` is a server, with a listening socket as its input. It runs nothing itself, so a
copy holds no site's data, and no thread or GPU is lost in the fork. With `--stand-in`, this file takes the place of
`python -m MODULE` where another program does the launching. To start at once, it imports only the standard library.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

FOLDER_VARIABLE = "SITEFOLD_FORK_SERVERS"  # the folder of their sockets
FOR_RANKS, FOR_FLARE = "torch", "nvflare"  # the sockets' names
STARTED = b"+"
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_DYING_SECONDS = 30.0


class Forked:
    """A fork server's child, used like a `Popen`. It is killed, with its process group, when we end."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def wait(self, timeout: float | None = None) -> int:
        ended = select.poll()
        ended.register(self.socket, select.POLLIN)
        if not ended.poll(None if timeout is None else timeout * 1000):
            raise subprocess.TimeoutExpired("a forked process", timeout or 0)
        # Only peeked at, since several threads may ask. A server that dies takes its children along.
        self.returncode = int(self.socket.recv(16, socket.MSG_PEEK) or -signal.SIGKILL)
        return self.returncode

    def kill(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    terminate = kill

    def __del__(self) -> None:
        self.socket.close()


def fork(
    server: str, command: Sequence[str], env: Mapping[str, str], streams: Sequence[int] = (0, 1, 2), cwd: str = "."
) -> Forked | None:
    """Ask a server for a process that runs a module with arguments. None if `env` leads to no living server."""
    if not (folder := env.get(FOLDER_VARIABLE)):
        return None
    request = {"command": command, "env": dict(env), "cwd": os.path.realpath(cwd)}
    child = Forked(socket.socket(socket.AF_UNIX))
    with suppress(OSError):
        child.socket.connect(f"{folder}/{server}")
        socket.send_fds(child.socket, [b" "], streams)
        child.socket.sendall(json.dumps(request).encode() + b"\n")
        if child.socket.recv(1) == STARTED:
            return child
    os.write(streams[2], f"The fork server is gone, so {command[0]} starts afresh, which takes longer.\n".encode())
    return None


def command_for(module: str) -> list[str]:
    """The command that runs a module, forked if it can be, with the working folder off the import path."""
    if os.environ.get(FOLDER_VARIABLE):
        return [sys.executable, "-P", "-S", __file__, "--stand-in", module]
    return _fresh(module)


def _fresh(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def _stand_in(module: str) -> None:
    if not (child := fork(FOR_FLARE, [module], os.environ)):
        os.execv(sys.executable, _fresh(module))
    either = select.poll()
    either.register(child.socket, select.POLLIN)
    either.register(1, select.POLLERR)  # whoever read our output is dead
    either.poll()
    child.kill()
    status = child.wait()
    os._exit(status if status >= 0 else 128 - status)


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
        """Fork a child for each client, and report its exit. It returns only in a child."""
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


def _serve(modules: list[str]) -> None:
    listener, before = socket.socket(fileno=os.dup(0)), dict(os.environ)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or each copy's collector would write to, and so copy, all that the imports made
    gc.enable()
    if not _can_fork():
        sys.exit(f"Importing {', '.join(modules)} opened a GPU or started a thread, and neither survives a fork.")
    set_by_imports = {name: value for name, value in os.environ.items() if name not in before}
    _become(_Server(listener).serve(), set_by_imports)


if __name__ == "__main__":
    if sys.argv[1] == "--stand-in":
        _stand_in(sys.argv[2])
    _serve(sys.argv[1:])
