"""Preparing what NVFlare takes: start-up kits for parties on this machine, and a job as one folder."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sitefold.config.job import Job
from sitefold.errors import RunError
from sitefold.processes import ProcessTree
from sitefold.runs.job_copy import copy_job
from sitefold.runs.request import RunRequest

SERVER = "localhost"
_ADMIN, _ORGANISATION, _PROJECT = "admin@example.com", "sitefold", "sitefold"
_BUILDERS = "workspace.Workspace", "static_file.StaticFile", "cert.Cert", "signature.Signature"


@dataclass(frozen=True)
class Kits:
    """The folder of one project's start-up kits."""

    root: Path

    @property
    def admin(self) -> Path:
        return self.root / _ADMIN

    def start(self, party: str, tree: ProcessTree, log: Path, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start a party as its start.sh does, but with this Python, and not detached."""
        role = "server" if party == SERVER else "client"
        command = [sys.executable, "-P", "-m", f"nvflare.private.fed.app.{role}.{role}_train"]
        command += ["-m", str(self.root / party), "-s", f"fed_{role}.json"]
        command += ["--set", "secure_train=true", f"org={_ORGANISATION}", "config_folder=config"]
        if party != SERVER:
            command.append(f"uid={party}")
        return tree.start(command, log, {**tree.own_temporary_files, **env})


def provision(folder: Path, sites: Sequence[str], port: int, further_admins: Mapping[str, str] | None = None) -> Kits:
    """`nvflare provision`, which unlike `nvflare poc prepare` leaves the user's NVFlare configuration alone.

    `further_admins` gives a role for each name. The kits come as `sitefold site init` leaves them.
    """
    from sitefold.flare.kit import make_safe  # a simulated run's command does not import NVFlare

    participants: list[dict[str, Any]] = [
        {"name": SERVER, "type": "server", "fed_learn_port": port, "admin_port": port},
        *({"name": site, "type": "client"} for site in sites),
        {"name": _ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": name, "type": "admin", "role": role} for name, role in (further_admins or {}).items()),
    ]
    project = {
        "api_version": 3,
        "name": _PROJECT,
        "participants": [party | {"org": _ORGANISATION} for party in participants],
        "builders": [{"path": f"nvflare.lighter.impl.{builder}Builder"} for builder in _BUILDERS],
    }
    (folder / "project.yml").write_text(json.dumps(project), "utf-8")  # JSON is YAML
    command = [sys.executable, "-P", "-m", "nvflare.cli", "provision", "-p", "project.yml", "-w", "kits"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    kits = Kits(folder / "kits" / _PROJECT / "prod_00")
    if done.returncode or not kits.admin.is_dir():
        raise RunError(f"`nvflare provision` failed:\n{done.stdout}{done.stderr}")
    for party in (SERVER, *sites):
        make_safe(kits.root / party)
    return kits


def stage(job: Job, request: RunRequest, scratch: Path, portable: bool = False) -> Path:
    """Write the job and its request under `scratch`, as the folder to submit."""
    folder = scratch / "staged" / flare_name(job.name)
    copy_job(job, folder, folder.name, portable)
    request.write(folder / "app")
    return folder


def flare_name(name: str) -> str:
    """The name in plain ASCII, which is all that NVFlare takes."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_.-") or "job"
