"""From the samples of a user's `Dataset` to a batch: stacked, or by the user's own `data.collate`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sitefold.data.names import some_of
from sitefold.errors import InputError
from sitefold.tensors import Batch

Collate = Callable[[list[Any]], Any]
_LABEL_KEYS = ("labels", "label")


def batch_of(samples: list[Any], places: list[int], collate: Collate | None) -> Batch:
    """`places` are the samples' numbers, for messages."""
    if collate:
        batch = _fields(collate(samples), "what data.collate returns")
        if odd := [name for name, tensor in batch.tensors.items() if tensor.shape[:1] != (len(samples),)]:
            raise InputError(
                f"data.collate gives {odd[0]} the shape {list(batch.tensors[odd[0]].shape)} for {len(samples)} "
                "samples. Each tensor needs a row for each sample: pad them, and put the batch first."
            )
        return batch
    first, *_ = rows = [_fields(sample, f"sample {place}") for sample, place in zip(samples, places, strict=True)]
    for row, place in zip(rows, places, strict=True):
        if row.tensors.keys() != first.tensors.keys():
            raise InputError(
                f"Samples {places[0]} and {place} of the data set have different parts. Give all the same."
            )
    return Batch({name: _stack([row.tensors[name] for row in rows], places) for name in first.tensors}, first.by_name)


def _fields(given: Any, what: str) -> Batch:
    if isinstance(given, Mapping):
        return _named(given, what)
    if not isinstance(given, tuple | list) or len(given) < 2:
        raise InputError(
            f"{what.capitalize()} of the data set is a {type(given).__name__}. Return (input, label), or a dict with "
            "the model's arguments and `labels`."
        )
    *inputs, label = given
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return _named({**inputs[0], "labels": label}, what)
    if len(inputs) == 1 and isinstance(inputs[0], tuple | list) and not all(map(np.isscalar, inputs[0])):
        inputs = list(inputs[0])
    return Batch.of([_tensor(value, "input", what) for value in inputs], _tensor(label, "label", what))


def _named(given: Mapping[str, Any], what: str) -> Batch:
    keys = [key for key in _LABEL_KEYS if key in given]
    if len(keys) != 1 or len(given) < 2:
        raise InputError(
            f"{what.capitalize()} has the keys {some_of(list(map(repr, given)), 12)}. It needs the model's arguments, "
            "and one of `labels` and `label`."
        )
    inputs = {key: _tensor(value, f"input {key!r}", what) for key, value in given.items() if key != keys[0]}
    return Batch(inputs | {"labels": _tensor(given[keys[0]], "label", what)}, by_name=True)


def _tensor(value: Any, role: str, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)  # a flipped view is refused
    except (TypeError, ValueError, RuntimeError):
        cure = "a class's number, and list the names in `classes`" if role == "label" else "tensors or arrays"
        raise InputError(f"The {role} of {what} is a {type(value).__name__}. Return {cure}.") from None


def _stack(column: list[Tensor], places: list[int]) -> Tensor:
    for tensor, place in zip(column, places, strict=True):
        if tensor.shape != column[0].shape:
            raise InputError(
                f"Samples {places[0]} and {place} of the data set have the shapes {list(column[0].shape)} and "
                f"{list(tensor.shape)}. Resize or pad them to one shape, or pad each batch with data.collate."
            )
    return torch.stack(column)
