"""Asking a fork server for a process, which then needs no imports of its own.

Run as a file, this stands in for `python -m MODULE` where another program does the launching. So that it starts at
once, it imports only the standard library.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

FOLDER_VARIABLE = "SITEFOLD_FORK_SERVERS"  # the folder of their sockets
FOR_RANKS, FOR_FLARE = "torch", "nvflare"  # the sockets' names
STARTED = b"+"


class Forked:
    """Like a `Popen` in a session of its own. It is killed, with its process group, when we end."""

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
    """`command` is a module and its arguments. None if `env` leads to no server, or it is gone."""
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
    """With this interpreter, whose environment may not be activated, and the working folder off the import path."""
    return [sys.executable, "-P", "-S", __file__, module] if os.environ.get(FOLDER_VARIABLE) else _fresh(module)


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
    os._exit(status if (status := child.wait()) >= 0 else 128 - status)


if __name__ == "__main__":
    _stand_in(sys.argv[1])
