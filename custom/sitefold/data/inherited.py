"""The open files and connections that a forked worker inherits with a user's `Dataset`."""

import fcntl
import os
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")  # where there is none, workers are spawned and inherit nothing
_STANDARD_STREAMS = 3

_cut_ends: list[socket.socket] = []  # in a worker: the far ends of what stands in for the connections


def open_sockets() -> frozenset[int]:
    """This process's sockets, by inode."""
    return frozenset(status.st_ino for status in _descriptors(stat.S_ISSOCK).values())


def detach_worker(connections: frozenset[int], worker_id: int) -> None:
    """Give the worker its own place in each open file, and take away the `connections`, which cannot be copied."""
    for descriptor in _descriptors(stat.S_ISREG):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if flags & (os.O_WRONLY | os.O_APPEND) == 0:  # a log's writers do need to share their place
            own = os.open(_DESCRIPTORS / str(descriptor), flags & os.O_ACCMODE)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)
    for descriptor, status in _descriptors(stat.S_ISSOCK).items():
        if status.st_ino in connections:
            # It looks closed by the server, so an idle one does no harm and a pool of them connects again.
            near, far = socket.socketpair()
            far.shutdown(socket.SHUT_WR)
            far.setblocking(False)
            os.dup2(near.fileno(), descriptor)
            near.close()
            _cut_ends.append(far)


def used_cut_connection() -> bool:
    for end in _cut_ends:
        with suppress(BlockingIOError):
            if end.recv(1):
                return True
    return False


def _descriptors(is_kind: Callable[[int], bool]) -> dict[int, os.stat_result]:
    found = {}
    for descriptor in (int(entry.name) for entry in _DESCRIPTORS.glob("*")):
        with suppress(OSError):  # closed since, as the listing's own is
            if descriptor >= _STANDARD_STREAMS and is_kind((status := os.fstat(descriptor)).st_mode):
                found[descriptor] = status
    return found
