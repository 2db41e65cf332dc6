"""Loading batches: in worker processes, with users' random transforms seeded, and onto the device."""

import fcntl
import os
import random
import socket
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sitefold.data.splits import Indices
from sitefold.errors import InputError, SitefoldError

Task = TypeVar("Task")

_DESCRIPTORS = Path("/proc/self/fd")
_STANDARD_STREAMS = 3
_SHARED_CONNECTION = (
    "The data set reads through one connection, and several workers would get each other's replies. "
    "Set data.workers to 0 or 1, or connect anew in __getitem__ whenever os.getpid() has changed."
)

_cut_ends: list[socket.socket] = []  # in a worker: the far ends of what stands in for the connections


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device, without waiting for a GPU's queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take(tensor: Tensor, rows: Indices) -> Tensor:
    """`tensor[rows]`. On the CPU, NumPy copies short runs of bytes several times faster than torch."""
    if tensor.is_cpu:
        return torch.from_numpy(tensor.numpy()[rows])
    return tensor.index_select(0, send(torch.from_numpy(rows), tensor.device))


def put(tensor: Tensor, rows: Indices, values: Tensor) -> None:
    """`tensor[rows] = values`, by the same routes as `take`."""
    if tensor.is_cpu:
        tensor.numpy()[rows] = values.numpy()
    else:
        tensor.index_copy_(0, send(torch.from_numpy(rows), tensor.device), values)


def read_ahead(
    read: Callable[[Task], Any],
    tasks: Iterable[Task],
    workers: int,
    device: torch.device,
    start_worker: Callable[[int], None] | None = None,
) -> Iterator[Any]:
    """`map(read, tasks)` over worker processes, which end when the iterator is finished or dropped."""
    if workers == 0:
        yield from map(read, tasks)
        return
    loader = DataLoader(
        _Reader(read),
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        multiprocessing_context="fork",  # Python 3.14's default would pickle a user's Dataset, and import torch anew
        worker_init_fn=start_worker,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting it would draw from the global one, and change dropout
    )
    for result in loader:
        if isinstance(result, SitefoldError):
            raise result
        yield result


@dataclass
class _Reader(Dataset):
    read: Callable[[Any], Any]

    def __getitem__(self, task: Any) -> Any:
        try:
            return self.read(task)
        except SitefoldError as error:
            return error  # raised here, DataLoader would bury the message in a traceback
        except Exception:
            for end in _cut_ends:
                with suppress(BlockingIOError):
                    if end.recv(1):  # the data set has used a connection that `detach_worker` took away
                        return InputError(_SHARED_CONNECTION)
            raise


def open_sockets() -> frozenset[int]:
    """This process's sockets, by inode."""
    return frozenset(status.st_ino for status in _descriptors(stat.S_ISSOCK).values())


def detach_worker(connections: frozenset[int], worker_id: int) -> None:
    """Give a forked worker its own place in each open file, and take away the `connections`, which cannot be copied."""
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


def _descriptors(is_kind: Callable[[int], bool]) -> dict[int, os.stat_result]:
    found = {}
    for descriptor in (int(entry.name) for entry in _DESCRIPTORS.glob("*")):
        with suppress(OSError):  # closed since, as the listing's own is
            if descriptor >= _STANDARD_STREAMS and is_kind((status := os.fstat(descriptor)).st_mode):
                found[descriptor] = status
    return found


def seed_globals(seed: int) -> None:
    """Seed the generators that users' code draws from on the CPU."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def globals_restored() -> Iterator[None]:
    """Put the global generators of torch, NumPy and Python back as they were."""
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
