"""Tensors with a little JSON beside them, in one checked safetensors file. Nothing is ever unpickled."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sitefold.errors import InputError
from sitefold.files import check_format, replacing
from sitefold.tensors import Weights, raw_bytes

FORMAT = 1
NEWEST_FORMAT = 3  # of checkpoints, which name the rules that a run began with, and of a site's state


class DamagedFile(InputError):
    pass


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None, mode: int = 0o666
) -> None:
    own: Weights = {}
    storages = set()
    for key, tensor in tensors.items():
        tensor = tensor.contiguous()
        storage = tensor.untyped_storage().data_ptr()
        own[key] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    header = json.dumps({"format": FORMAT, "crc32": _checksum(own), **(notes or {})})
    with replacing(path) as scratch:
        scratch.touch(mode)
        usual_mode = scratch.stat().st_mode
        try:
            save_file(own, scratch, {"sitefold": header})
            scratch.chmod(usual_mode)  # safetensors writes for its owner alone, whatever the umask
        except SafetensorError as error:
            raise OSError(str(error)) from error


def load_notes(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            notes = json.loads(file.metadata()["sitefold"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is missing or damaged ({error}).") from None
    check_format(path, notes.get("format"), NEWEST_FORMAT)
    return notes


def load_tensors(path: Path) -> tuple[Weights, dict[str, Any]]:
    notes = load_notes(path)
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
    if _checksum(tensors) != notes["crc32"]:
        raise DamagedFile(f"{path} is damaged (its checksum does not match).")
    return tensors, notes


def _checksum(tensors: Weights) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(raw_bytes(tensors[key]), checksum)
    return checksum
