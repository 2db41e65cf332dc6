"""A script at one site, in this process, with the real server logic behind it."""

import os
import sys
from contextlib import chdir, suppress

import pytest

from job_folders import write_job
from sitefold.config.job import LOCAL_SITE, Job, open_job
from sitefold.config.reading import as_table
from sitefold.launch.starting import locked_for_run
from sitefold.rank import Connection, run_rank
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.runtime.spec import SPEC_VARIABLE, SiteSpec

ALONE = {"federation.sites": 1, "train.ranks": 1}


def script_job(folder, code, settings=None):
    return write_job(folder, ALONE | {"federation.rounds": 3} | (settings or {}), "script_ddp", {"train.py": code})


class Killed(Exception):
    pass


def run_script(job, out, settings=None, restarts=False):
    """With `restarts`, the script is ended as each round is handed out, and the run resumed."""
    job = open_job(job, ALONE | (settings or {}))
    spec = SiteSpec(
        role="local",
        site=LOCAL_SITE,
        table=as_table(job.site_settings(LOCAL_SITE)),
        app=job.app,
        folder=out / "sites" / LOCAL_SITE,
    )
    spec.run_folder, spec.resume = out, (out / "result.json").exists()
    with locked_for_run(
        RunFolder(out), Job(job.name, job.app, spec.settings), RunRequest(resume=spec.resume)
    ) as request:
        spec.run_id = request.id
        spec.folder.mkdir(parents=True, exist_ok=True)
        return _until_done(spec, out, restarts)


def _until_done(spec, out, restarts):
    started = set()

    def kill(event):
        task = event.get("round", event.get("text")) if event["kind"] in ("round", "phase") else None
        if restarts and task and task not in started:
            started.add(task)
            raise Killed

    while True:
        (file := out.with_suffix(".json")).write_text(spec.model_dump_json())
        with pytest.MonkeyPatch.context() as patch, chdir(out.parent), suppress(Killed):
            patch.setattr(os, "environ", os.environ | {SPEC_VARIABLE: str(file)})
            patch.setattr(sys, "argv", [])
            patch.setattr(Connection, "link", None)
            patch.setattr(Connection, "holds_update", False)
            patch.setattr(Connection, "listener", kill)
            patch.delitem(sys.modules, "opacus", raising=False)  # another test's, which would turn seeding off
            run_rank(spec)
            return out
        spec.resume = True
