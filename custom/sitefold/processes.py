"""Child processes that never outlive their owner, even when the owner is killed outright.

NVFlare and torchrun start children in sessions of their own, so neither a signal nor a process group reaches them
all. Each descendant inherits a unique mark in its environment instead, and a small guard process ends whatever
carries that mark once the owner's end of a pipe closes.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

_USERS_TMPDIR = "SITEFOLD_USERS_TMPDIR"
_LONGEST_PARENT = 50


def users_temporary_folder() -> str:
    return os.environ.get(_USERS_TMPDIR) or tempfile.gettempdir()


def _scratch_parent() -> str:
    """A socket's whole path must fit in 107 bytes, and the simulator splits its paths at spaces."""
    users = users_temporary_folder()
    usable = len(os.fsencode(users)) <= _LONGEST_PARENT and " " not in users
    return tempfile.gettempdir() if usable or _USERS_TMPDIR in os.environ else "/tmp"


class ProcessTree:
    """Some processes, all their descendants, and a private scratch folder. `close` removes them all."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="sitefold-", dir=_scratch_parent()))
        self._mark = f"SITEFOLD_TREE_{uuid.uuid4().hex}"
        self._children: list[subprocess.Popen[bytes]] = []
        self._guard = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._mark, str(self.scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def own_temporary_files(self) -> dict[str, str]:
        """Variables that keep a child's temporary files in the scratch folder: a killed child removes none itself."""
        return {"TMPDIR": str(self.scratch), _USERS_TMPDIR: users_temporary_folder()}

    def start(
        self,
        command: Sequence[str | Path],
        log: Path | None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> subprocess.Popen[bytes]:
        """Without a `log`, the child prints where we do."""
        output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600) if log else None
        try:
            child = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {}), self._mark: "1"},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        finally:
            if output is not None:
                os.close(output)
        self._children.append(child)
        return child

    def close(self) -> None:
        _remove(self._mark, self.scratch)
        for child in (*self._children, self._guard):
            child.kill()
            child.wait()
        assert self._guard.stdin
        self._guard.stdin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def reserve_port() -> socket.socket:
    """A free port that the system gives to nobody else while this socket is open, and that a child can listen on."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def _remove(mark: str, scratch: Path) -> None:
    import psutil

    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        marked = [process for process in psutil.process_iter(["environ"]) if mark in (process.info["environ"] or ())]
        if not marked:
            break
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    _remove(sys.argv[1], Path(sys.argv[2]))
