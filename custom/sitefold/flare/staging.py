"""A job as the one folder that NVFlare takes."""

import re
from pathlib import Path

from sitefold.config.job import Job
from sitefold.runs.job_copy import copy_job
from sitefold.runs.request import RunRequest


def stage(job: Job, request: RunRequest, scratch: Path, portable: bool = False) -> Path:
    folder = scratch / "staged" / flare_name(job.name)
    copy_job(job, folder, folder.name, portable)
    request.write(folder / "app")
    return folder


def flare_name(name: str) -> str:
    """The name in plain ASCII, which is all that NVFlare takes."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_.-") or "job"
