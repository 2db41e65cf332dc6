"""Child processes that never outlive their owner, even if that is killed, and a process's own ports and memory.

NVFlare and torchrun start children in sessions of their own, so neither a signal nor a process group reaches them
all. Each descendant inherits a unique mark in its environment instead, and a small guard process ends whatever
carries that mark once the owner's end of a pipe closes.
"""

import ctypes
import gc
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from sitefold.forking import Forked, fork

Child = subprocess.Popen[bytes] | Forked
_USERS_TMPDIR = "SITEFOLD_USERS_TMPDIR"
_LONGEST_PARENT = 50
WORTH_RELEASING = 64 * 2**20  # bytes
_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}


def users_temporary_folder() -> str:
    """The user's TMPDIR, also in a child whose own is a scratch folder."""
    return os.environ.get(_USERS_TMPDIR) or tempfile.gettempdir()


def own_import_path() -> dict[str, str]:
    """The variable with which a child finds Sitefold where we did: a job may have brought it along."""
    return {"PYTHONPATH": os.pathsep.join(sys.path)}


def _scratch_parent() -> str:
    """A socket's whole path must fit in 107 bytes, and the simulator splits its paths at spaces."""
    users = users_temporary_folder()
    usable = len(os.fsencode(users)) <= _LONGEST_PARENT and " " not in users
    return tempfile.gettempdir() if usable or _USERS_TMPDIR in os.environ else "/tmp"


class ProcessTree(AbstractContextManager["ProcessTree"]):
    """Some processes, all their descendants, and a private scratch folder. `close` removes them all."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="sitefold-", dir=_scratch_parent()))
        self._mark = f"SITEFOLD_TREE_{uuid.uuid4().hex}"
        self._children: list[subprocess.Popen[bytes]] = []
        self._forked: list[Forked] = []
        self._guard = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._mark, str(self.scratch)],
            env=os.environ | own_import_path(),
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
        stdin: int = subprocess.DEVNULL,
    ) -> subprocess.Popen[bytes]:
        """Start a child. Without a `log`, it prints where we do."""
        with _appending(log) as out:
            child = subprocess.Popen(
                command, env=self._marked(env), cwd=cwd, stdin=stdin, stdout=out, stderr=out, start_new_session=True
            )
        self._children.append(child)
        return child

    def start_module(
        self, server: str, command: Sequence[str], log: Path | None, env: Mapping[str, str], cwd: Path | None = None
    ) -> Child:
        """`python -P -m COMMAND`, from that fork server if the run has it."""
        with _appending(log) as output, Path(os.devnull).open() as nothing:
            streams = [nothing.fileno(), output or 1, output or 2]
            if child := fork(server, command, self._marked(env), streams, str(cwd or ".")):
                self._forked.append(child)
        return child or self.start([sys.executable, "-P", "-m", *command], log, env, cwd)

    def _marked(self, env: Mapping[str, str] | None) -> dict[str, str]:
        return {**os.environ, "PYTHONUNBUFFERED": "1", **(env or {}), self._mark: "1"}

    def close(self) -> None:
        for forked in self._forked:  # they show their server's environment, which may lack our mark
            forked.kill()
        for forked in self._forked:
            forked.wait()
        _remove(self._mark, self.scratch)
        for child in (*self._children, self._guard):
            child.kill()
            child.wait()
        assert self._guard.stdin
        self._guard.stdin.close()

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _appending(log: Path | None) -> Iterator[int | None]:
    with open(log or os.devnull, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        yield file.fileno() if log else None


@contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """While the block runs, call `action` every so many seconds on another thread."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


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


def release_freed() -> None:
    """Return freed memory to the system. glibc keeps what lies between other blocks, which can be a whole model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reread_malloc_variables() -> None:
    """Apply the MALLOC_ variables in a forked process: glibc reads them only as a program starts."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for name, option in _MALLOPT.items():
            if (size := os.environ.get(name, "")).isdecimal():
                mallopt(option, int(size))


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector off a block's imports: it would walk torch's many objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":  # the guard
    sys.stdin.buffer.read()
    _remove(sys.argv[1], Path(sys.argv[2]))
