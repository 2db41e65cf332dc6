"""Reading batches in worker processes, and moving them to the device."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sitefold.data.inherited import used_cut_connection
from sitefold.data.splits import Indices
from sitefold.errors import InputError, SitefoldError

Task = TypeVar("Task")

# Python 3.14's default, a fork server, would pickle a user's Dataset, which may hold lambdas and open files, and would
# import torch again for each pass over the data. Forking is safe only on Linux.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the CPU without waiting for a GPU's queued work."""
    if device.type == "cuda":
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
        multiprocessing_context=_START_METHOD,
        worker_init_fn=start_worker,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting it would draw from the global one, and change dropout
    )
    for result in loader:
        if isinstance(result, SitefoldError):
            raise result
        yield result


class _Reader(Dataset):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, task: Any) -> Any:
        try:
            return self._read(task)
        except SitefoldError as error:
            return error  # raised here, DataLoader would bury the message in a traceback
        except Exception:
            if not used_cut_connection():
                raise
            return InputError(
                "The data set reads through one connection, and several workers would get each other's replies. "
                "Set data.workers to 0 or 1, or connect anew in __getitem__ whenever os.getpid() has changed."
            )


def _unchanged(result: Any) -> Any:
    return result
