"""`sitefold.run`: a federation in the simulator, in a POC, or on a running deployment."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.flare.simulator import simulate
from sitefold.launch import control
from sitefold.launch.detaching import Started
from sitefold.launch.display import open_display, print_plainly
from sitefold.launch.folder_lock import PathLike, choose_folder, locked_for_run
from sitefold.launch.preflight import plan_sites
from sitefold.launch.watching import watch
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.forking import describe_fork, fork_beside, plan_fork
from sitefold.runs.holders import LetGo
from sitefold.runs.launch_record import open_submission
from sitefold.runs.request import RunRequest
from sitefold.runs.result import Result
from sitefold.settings.checks import check_site_count
from sitefold.settings.job import LOCAL_SITE, Job, numbered_sites, open_job
from sitefold.settings.reading_only import without_training

Start = Callable[[Job, RunFolder, RunRequest], Generator[Event, None, None]]
_ON_THIS_MACHINE = ("sim", "poc")


@dataclass(frozen=True)
class _Environment:
    sites: list[str]
    start: Start
    stop: Callable[[RunFolder], None] = lambda folder: None  # a run that closing `start` does not end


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
    return launch(job, settings or {}, sites, on, out, resume, from_round, quiet)


def launch(
    job: PathLike,
    settings: Mapping[str, Any],
    sites: int | None,
    on: PathLike,
    out: PathLike | None,
    resume: bool,
    from_round: int | None = None,
    quiet: bool = False,
    started: Started | None = None,
) -> Result:
    """`started` is for a detached run, and is called once the server has accepted it or put it in its queue."""
    overrides = _overrides(settings, sites)
    opened = open_job(job, overrides, data_is_here=on in _ON_THIS_MACHINE)
    resumed = choose_folder(opened, out, resume=True) if resume else None
    if resumed and on not in _ON_THIS_MACHINE and open_submission(resumed):
        control.catch_up(resumed, Path(on).expanduser())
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
        request = RunRequest(name=opened.name, resume=resume, sites=environment.sites)
        _see_through(environment, opened, folder, request, quiet, started)
    return Result.load(folder.path)


def gather_statistics(
    job: PathLike, settings: Mapping[str, Any], sites: int | None, on: PathLike, out: PathLike | None
) -> RunFolder:
    overrides = _overrides(settings, sites)
    opened = without_training(open_job(job, overrides, data_is_here=on in _ON_THIS_MACHINE))
    with _environment(on, opened, overrides.get("federation.sites"), []) as environment:
        folder = choose_folder(opened, out, resume=False, suffix="-stats")
        request = RunRequest(name=opened.name, purpose="statistics", sites=environment.sites)
        _see_through(environment, opened, folder, request)
    return folder


def _overrides(settings: Mapping[str, Any], sites: int | None) -> dict[str, Any]:
    overrides = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}
    return overrides if sites is None else overrides | {"federation.sites": sites}


def _see_through(
    environment: _Environment,
    job: Job,
    folder: RunFolder,
    request: RunRequest,
    quiet: bool = False,
    started: Started | None = None,
) -> None:
    with locked_for_run(folder, job, request, detached=bool(started)) as request:
        try:
            with (
                open_display(quiet, plain=bool(started)) as display,
                closing(environment.start(job, folder, request)) as events,
            ):
                watch(_announcing(events, partial(started, folder)) if started else events, folder, display)
        except KeyboardInterrupt as interruption:
            if not isinstance(interruption, LetGo):
                environment.stop(folder)
            raise
        folder.check_completed()


def _announcing(events: Iterator[Event], started: Callable[[], None]) -> Iterator[Event]:
    for event in events:
        yield event
        if event["kind"] == "start" or event.get("queued"):
            started()
            break
    yield from events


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
        if on == "sim":
            yield _Environment(sites, simulate)
        else:
            from sitefold.flare.poc import run_in_poc

            yield _Environment(sites, run_in_poc)
        return
    from sitefold.flare.admin import Admin
    from sitefold.flare.deployment import run_on_deployment, stop_on_deployment, wait_for_sites

    job.check_sites()
    with Admin(Path(on).expanduser()) as admin:
        sites = wait_for_sites(admin, job.settings.federation, count, earlier)
        check_site_count(job.settings, len(sites))
        yield _Environment(sites, partial(run_on_deployment, admin), partial(stop_on_deployment, admin))
