"""Checks that an update passes before any of it reaches a strategy."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from sitefold.errors import BadUpdate


def check_tensors(tensors: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> None:
    """Raise `BadUpdate` unless `tensors` is a finite delta for the weights `like`. Reads one tensor at a time."""
    check_keys(tensors.keys(), like.keys())
    for key, weight in like.items():
        tensor = tensors[key]
        check_form(key, tensor, weight.shape, torch.float32 if weight.is_floating_point() else torch.int64)
        if tensor.is_floating_point() and tensor.numel():
            extremes = torch.stack(tensor.aminmax())  # NaN reaches both, and no mask is allocated
            if not extremes.isfinite().all():
                raise BadUpdate(f"{key} holds {'NaN' if extremes.isnan().any() else 'infinity'}")


def check_size(size: int, like: Iterable[Tensor]) -> None:
    """Refuse a message of `size` bytes before any of it is read back, if a whole delta for `like` is smaller."""
    whole = sum(weight.numel() * (4 if weight.is_floating_point() else 8) + 1024 for weight in like)
    if size > 1.01 * whole + 2**20:  # with room for framing and scores
        raise BadUpdate(f"its {size:,} bytes are more than an update of this model can take")


def check_keys(found: Collection[str], expected: Collection[str]) -> None:
    faults = [
        f"{kind} tensors: {_first_few(keys)}"
        for kind, keys in (("missing", set(expected) - set(found)), ("extra", set(found) - set(expected)))
        if keys
    ]
    if faults:
        raise BadUpdate("; ".join(faults))


def check_form(key: str, tensor: object, shape: Sequence[int], dtype: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        raise BadUpdate(f"{key} has the wrong type: {type(tensor).__name__}, not a tensor")
    if list(tensor.shape) != list(shape):
        raise BadUpdate(f"{key} has the wrong shape: {list(tensor.shape)}, not {list(shape)}")
    if tensor.dtype != dtype:
        raise BadUpdate(f"{key} has the wrong type: {tensor.dtype}, not {dtype}")


def _first_few(keys: Collection[str]) -> str:
    # A site chose these names, so they are quoted and cut short before they reach the log.
    names = sorted(repr(key)[:80] for key in keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
