"""`sitefold.run`: a federation in the simulator, in a POC, or on a running deployment."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.flare.simulator import simulate
from sitefold.launch.display import open_display
from sitefold.launch.folder_lock import PathLike, choose_folder, locked_for_run
from sitefold.launch.preflight import plan_sites
from sitefold.launch.watching import watch
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.runs.result import Result
from sitefold.settings.checks import check_site_count
from sitefold.settings.job import LOCAL_SITE, Job, numbered_sites, open_job

Start = Callable[[Job, RunFolder, RunRequest], Generator[Event, None, None]]
_ON_THIS_MACHINE = ("sim", "poc")


def run(
    job: PathLike,
    *,
    sites: int | None = None,
    on: PathLike = "sim",
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> Result:
    """Run a federation to its end, as `sitefold run` does. `settings` is like `--set`: `{"train.lr": 0.05}`.

    Raises InputError for bad settings or data, and RunError for a run that failed.
    """
    overrides = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in (settings or {}).items()}
    if sites is not None:
        overrides["federation.sites"] = sites
    opened = open_job(job, overrides, data_is_here=on in _ON_THIS_MACHINE)
    resumed = choose_folder(opened, out, resume=True) if resume else None
    earlier = resumed.sites_to_resume() if resumed else []
    if earlier == [LOCAL_SITE]:
        raise InputError("That run was made by `sitefold train`. Resume it with the same command.")
    with _environment(on, opened, overrides.get("federation.sites"), earlier) as (names, start):
        folder = resumed or choose_folder(opened, out, resume=False)
        with (
            locked_for_run(folder, opened, RunRequest(name=opened.name, resume=resume, sites=names)) as request,
            open_display(quiet) as display,
            closing(start(opened, folder, request)) as events,
        ):
            watch(events, folder, display)
            folder.check_completed()
    return Result.load(folder.path)


@contextmanager
def _environment(on: PathLike, job: Job, count: int | None, earlier: list[str]) -> Iterator[tuple[list[str], Start]]:
    """The run's sites, and how to start it. A resumed run keeps its `earlier` sites."""
    if earlier and count and count != len(earlier):
        raise InputError(f"Cannot resume with {count} sites (federation.sites): the run has {len(earlier)}.")
    if on in _ON_THIS_MACHINE:
        sites = earlier or numbered_sites(job.settings.federation.sites)
        plan_sites(job, sites)
        if on == "sim":
            yield sites, simulate
        else:
            from sitefold.flare.poc import run_in_poc

            yield sites, run_in_poc
        return
    from sitefold.flare.admin import Admin
    from sitefold.flare.deployment import run_on_deployment, wait_for_sites

    job.check_sites()
    with Admin(Path(on).expanduser()) as admin:
        sites = wait_for_sites(admin, job.settings.federation, count, earlier)
        check_site_count(job.settings, len(sites))
        yield sites, partial(run_on_deployment, admin)
