"""The record for an auditor. It only grows: a round that is done again stands in it twice."""

import hashlib
import json
import platform
from collections.abc import Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from sitefold.config.job import Job
from sitefold.files import append_line, timestamp
from sitefold.runs.folder import FORMAT, RunFolder
from sitefold.version import __version__

_LIBRARIES = ("torch", "nvflare", "deepspeed")


def write(folder: RunFolder, kind: str, **fields: Any) -> None:
    append_line(folder.audit, {"format": FORMAT, "time": timestamp(), "kind": kind, **fields}, durable=True)


def write_end(folder: RunFolder, status: str, rounds_done: int) -> None:
    models = {file.name: file_hash(file) for file in folder.path.glob("*.safetensors")}
    write(folder, "end", status=status, round=rounds_done, file_sha256=models)


def describe_job(job: Job, settings: Mapping[str, Any]) -> dict[str, Any]:
    files = (file for file in sorted(job.code.rglob("*")) if file.is_file() and "__pycache__" not in file.parts)
    code = {file.relative_to(job.code).as_posix(): file_hash(file) for file in files}
    return {"job": job.name, "code": code, "code_sha256": _json_hash(code), "settings_sha256": _json_hash(settings)}


def versions() -> dict[str, str]:
    libraries = {name: found.version for name in _LIBRARIES for found in distributions(name=name)}
    return {"sitefold": __version__, "python": platform.python_version(), **libraries}


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_hash(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
