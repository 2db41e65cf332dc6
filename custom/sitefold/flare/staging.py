"""What the simulator, a POC and a deployment all need: the job as one folder, and NVFlare's last complaint."""

import json
import re
from pathlib import Path

from sitefold.runs.job_copy import copy_job
from sitefold.runs.request import RunRequest
from sitefold.settings.job import Job
from sitefold.site.supervisor import disk_is_full

TOKEN_KEY = "sitefold_submission"


def stage(job: Job, request: RunRequest, scratch: Path, portable: bool = False) -> Path:
    folder = scratch / "staged" / flare_name(job.name)
    copy_job(job, folder, folder.name, portable)
    request.write(folder / "app")
    return folder


def add_token(staged: Path, token: str) -> None:
    """To find the job by. NVFlare's own submit token is refused for a job with a file over 10 MB."""
    file = staged / "meta.json"
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | {TOKEN_KEY: token}), "utf-8")


def flare_name(name: str) -> str:
    """NVFlare takes only plain ASCII names."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_.-") or "job"


def ended_early(what: str, log: Path) -> str:
    lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
    errors = [re.sub(r"\x1b\[\d*(;\d+)*m", "", line) for line in lines[-200:] if "ERROR" in line]
    errors += ["The server's disk is full."] * disk_is_full(log.parent, "\n".join(lines[-200:]))
    return "\n".join([f"{what} ended before the run did. Go on with --resume. NVFlare's log: {log}", *errors[-2:]])
