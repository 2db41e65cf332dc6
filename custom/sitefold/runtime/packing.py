"""Values as JSON and tensors, for a file or for another rank. Unlike unpickling, unpacking can run no code."""

import json
import sys
from collections import Counter, OrderedDict, deque
from dataclasses import is_dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict, list, tuple, set, bytes)}
_PLAIN = (float, int, str, type(None))


def to_bytes(value: Any) -> bytes:
    """A line of JSON, and then its tensors, if it has any."""
    tensors: dict[str, Tensor] = {}
    line = json.dumps(packed(value, tensors)).encode()
    return line + b"\n" + save({key: tensor.contiguous() for key, tensor in tensors.items()}) if tensors else line


def from_bytes(message: bytes, device: torch.device) -> Any:
    line, _, tensors = message.partition(b"\n")
    return unpacked(json.loads(line), load(tensors) if tensors else {}, device)


def packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """A plain value, or a pair of a kind and its content. The tensors are copied into `tensors`."""
    if isinstance(value, _PLAIN) and not isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return ["numpy", [value.dtype.str, value.tolist()]]
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = value.detach().to("cpu", copy=True)
        return ["tensor" if value.is_cpu else "tensor on the device", key]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    if isinstance(value, deque):
        return ["deque", [value.maxlen, packed(list(value), tensors)]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            items = value.items() if isinstance(value, dict) else value
            return [name, [item if type(item) in _PLAIN else packed(item, tensors) for item in items]]
    record = _record_type(type(value).__module__, type(value).__name__)
    return ["record", [record.__module__, record.__name__, packed(vars(value), tensors)]]


def unpacked(tree: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if not isinstance(tree, list):
        return tree
    match tree:
        case "numpy", [dtype, values]:
            return np.array(values, dtype)[()]
        case "tensor" | "tensor on the device" as kind, key:
            return tensors[key].to("cpu" if kind == "tensor" else device, copy=True)
        case "path", text:
            return Path(text)
        case "deque", [most, items]:
            return deque(unpacked(items, tensors, device), most)
        case "record", [module, name, fields]:
            record, fields = _record_type(module, name), unpacked(fields, tensors, device)
            if issubclass(record, BaseModel):
                return record.model_construct(**fields)
            vars(blank := object.__new__(record)).update(fields)
            return blank
    container = _CONTAINERS[tree[0]]
    items = [unpacked(item, tensors, device) if type(item) is list else item for item in tree[1]]
    return container(dict(items) if issubclass(container, dict) else items)


def _record_type(module: str, name: str) -> Any:
    """One of Sitefold's own dataclasses or models, which are only filled in. Nothing is imported for it."""
    found = vars(sys.modules[module]).get(name) if module.startswith("sitefold.") else None
    if isinstance(found, type) and found.__module__ == module and (is_dataclass(found) or issubclass(found, BaseModel)):
        return found
    raise TypeError(f"a {name}")
