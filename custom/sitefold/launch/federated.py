"""`sitefold.run`: a federation in the simulator, in a POC, or on a running deployment."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.flare.one_machine import run_in_poc, simulate
from sitefold.launch.control import at_server
from sitefold.launch.display import print_plainly, watch
from sitefold.launch.starting import PathLike, choose_folder, locked_for_run, plan_sites
from sitefold.runs.events import Event
from sitefold.runs.folder import LetGo, RunFolder
from sitefold.runs.launch_record import open_submission
from sitefold.runs.request import RunRequest, describe_fork, fork_beside, plan_fork
from sitefold.runs.result import Result
from sitefold.settings.checks import check_site_count
from sitefold.settings.job import LOCAL_SITE, Job, numbered_sites, open_job
from sitefold.settings.reading_only import without_training

_ON_THIS_MACHINE = ("sim", "poc")


@dataclass(frozen=True)
class _Environment:
    sites: list[str]
    start: Callable[[Job, RunFolder, RunRequest], Generator[Event, None, None]]
    stop: Callable[[RunFolder], None] = lambda folder: None  # a run that closing `start` does not end

    def run(self, job: Job, folder: RunFolder, request: RunRequest, quiet: bool = False) -> None:
        with locked_for_run(folder, job, request) as request:
            try:
                watch(self.start(job, folder, request), folder, quiet)
            except KeyboardInterrupt as interruption:
                if not isinstance(interruption, LetGo):
                    self.stop(folder)
                raise


def run(
    job: PathLike,
    *,
    sites: int | None = None,
    on: PathLike = "sim",
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    from_round: int | None = None,
    quiet: bool = False,
) -> Result:
    """Run a federation to its end, as `sitefold run` does. `settings` is like `--set`: `{"train.lr": 0.05}`.

    With `resume`, `from_round` goes on from that round in a new folder, which the result names.
    Raises InputError for bad settings or data, and RunError for a run that failed.
    """
    overrides = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in (settings or {}).items()}
    overrides |= {} if sites is None else {"federation.sites": sites}
    opened = open_job(job, overrides, data_is_here=on in _ON_THIS_MACHINE)
    resumed = choose_folder(opened, out, resume=True) if resume else None
    if resumed and on not in _ON_THIS_MACHINE and open_submission(resumed):
        with at_server(resumed, Path(on).expanduser()) as remote:
            if remote:
                remote.look()  # brings the run back, if it has ended there
    earlier = resumed.sites_to_resume() if resumed else []
    if earlier == [LOCAL_SITE]:
        raise InputError("That run was made by `sitefold train`. Resume it with the same command.")
    fork = plan_fork(resumed, opened, from_round)
    with _environment(on, opened, overrides.get("federation.sites"), earlier) as environment:
        folder = resumed or choose_folder(opened, out, resume=False)
        if fork:
            source, folder = folder, fork_beside(folder, fork, on_server=on not in _ON_THIS_MACHINE)
            if not quiet:
                print_plainly({"kind": "note", "text": describe_fork(source, folder, fork)})
        environment.run(opened, folder, RunRequest(name=opened.name, resume=resume, sites=environment.sites), quiet)
    return Result.load(folder.path)


def gather_statistics(job: PathLike, overrides: Mapping[str, Any], on: PathLike, out: PathLike | None) -> RunFolder:
    opened = without_training(open_job(job, overrides, data_is_here=on in _ON_THIS_MACHINE))
    with _environment(on, opened, overrides.get("federation.sites"), []) as environment:
        folder = choose_folder(opened, out, resume=False, suffix="-stats")
        environment.run(opened, folder, RunRequest(name=opened.name, purpose="statistics", sites=environment.sites))
    return folder


@contextmanager
def _environment(on: PathLike, job: Job, count: int | None, earlier: list[str]) -> Iterator[_Environment]:
    """The run's sites, and how to start it. A resumed run keeps its `earlier` sites."""
    if earlier and count and count != len(earlier):
        raise InputError(f"Cannot resume with {count} sites (federation.sites): the run has {len(earlier)}.")
    if on in _ON_THIS_MACHINE:
        sites = earlier or numbered_sites(job.settings.federation.sites)
        plan_sites(job, sites)
        if not earlier and (checkpoint := job.settings.model.checkpoint) and not Path(checkpoint).is_file():
            raise InputError(f"model.checkpoint: there is no file {checkpoint}.")
        yield _Environment(sites, simulate if on == "sim" else run_in_poc)
        return
    from sitefold.flare.deployment import Admin, choose_sites, run_on_deployment, stop_on_deployment

    job.check_sites()
    with Admin(Path(on).expanduser()) as admin:
        sites = choose_sites(admin, job.settings.federation, count, earlier)
        check_site_count(job.settings, len(sites))
        yield _Environment(sites, partial(run_on_deployment, admin), partial(stop_on_deployment, admin))
