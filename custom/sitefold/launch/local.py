"""`sitefold train`: one site alone, with ranks of its own or those of the user's launcher."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sitefold.errors import InputError, RunError
from sitefold.files import append_line, make_private_folder, timestamp
from sitefold.launch.detaching import Started
from sitefold.launch.display import open_display, print_plainly
from sitefold.launch.folder_lock import PathLike, choose_folder, locked_for_run
from sitefold.launch.node import follow_once
from sitefold.launch.preflight import plan_sites
from sitefold.launch.srun import adopt_tasks_as_ranks, tasks_as_nodes
from sitefold.messages import BAD_INPUT
from sitefold.runs.folder import FORMAT, RunFolder
from sitefold.runs.following import POLL_SECONDS, new_events
from sitefold.runs.forking import describe_fork, fork_beside, plan_fork
from sitefold.runs.request import RunRequest
from sitefold.runs.result import Result
from sitefold.settings.job import LOCAL_SITE, Job
from sitefold.settings.reading import as_table
from sitefold.settings.schema import Train
from sitefold.site.devices import Placement, is_mig, visible_gpus
from sitefold.site.group import LOG_NAME, RankGroup
from sitefold.site.spec import BACKEND_VARIABLE, SPEC_VARIABLE, SiteSpec
from sitefold.stalls import is_stalled, watch_progress


def under_launcher() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


def train(
    job: Job, out: PathLike | None, resume: bool, from_round: int | None = None, started: Started | None = None
) -> Result | None:
    """The result, except on a launcher's further ranks. `started` is for a detached run."""
    job = job.alone()
    if not under_launcher():
        adopt_tasks_as_ranks()
    nodes = None if under_launcher() else tasks_as_nodes()
    if started and (nodes or under_launcher()):
        raise InputError("A launcher would end the ranks that --detach leaves behind. Leave --detach out.")
    private = nodes.added_to(None, job.settings.train) if nodes else None
    settings, placement = plan_sites(job, [LOCAL_SITE], private)[LOCAL_SITE]
    spec = SiteSpec(
        role="local", site=LOCAL_SITE, table=as_table(settings), app=job.app, folder=Path(), job_name=job.name
    )
    if nodes and nodes.number:
        follow_once(nodes, spec.model_copy(update={"role": "joining"}), placement)
        return None
    if under_launcher() and int(os.environ["RANK"]):
        _be_a_rank(spec)
        return None
    job = Job(job.name, job.app, settings)
    folder = _folder_for(job, out, resume, from_round)
    with locked_for_run(folder, job, RunRequest(resume=resume, sites=[LOCAL_SITE]), bool(started)) as request:
        spec.folder, spec.run_folder, spec.run_id, spec.resume = (
            folder.site(LOCAL_SITE),
            folder.path,
            request.id,
            resume,
        )
        make_private_folder(spec.folder)
        with _telling_of_stalls(folder):
            if under_launcher():
                watch_progress(spec.folder)
                _be_a_rank(spec)
            else:
                _start_ranks(spec, placement, folder, started)
        if folder.read_result()["status"] != "completed":
            raise RunError("The script ended before the run did. It must loop over session.rounds().")
    return Result.load(folder.path)


def _folder_for(job: Job, out: PathLike | None, resume: bool, from_round: int | None) -> RunFolder:
    resumed = choose_folder(job, out, resume=True) if resume else None
    if resumed and resumed.sites_to_resume() not in ([], [LOCAL_SITE]):
        raise InputError(f"{resumed.path} holds a federated run. Resume it with `sitefold run`.")
    if (fork := plan_fork(resumed, job, from_round)) and resumed:
        folder = fork_beside(resumed, fork)
        print_plainly({"kind": "note", "text": describe_fork(resumed, folder, fork)})
        return folder
    return resumed or choose_folder(job, out, resume=False)


@contextmanager
def _telling_of_stalls(folder: RunFolder) -> Iterator[None]:
    over, began = threading.Event(), time.time()

    def look_out(stalled: bool = False) -> None:
        while not over.wait(1):
            if stalled != (stalled := is_stalled(folder.site(LOCAL_SITE), began)):
                event = {"format": FORMAT, "kind": "stall", "time": timestamp(), "site": LOCAL_SITE, "stalled": stalled}
                if under_launcher():  # nothing follows the events there
                    print_plainly(event)
                with suppress(RunError):
                    append_line(folder.events, event)

    threading.Thread(target=look_out, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _start_ranks(spec: SiteSpec, placement: Placement, folder: RunFolder, started: Started | None) -> None:
    events, log = new_events(folder, folder.end_of_events()), spec.folder / LOG_NAME
    with open_display(quiet=False, plain=bool(started)) as display, RankGroup(spec, placement, log) as ranks:
        while True:
            finished, failure = ranks.finished, ranks.failure()
            for event in next(events):
                display(event)
                if started and event["kind"] == "start":
                    started(folder)
            if failure:
                raise (InputError if failure.kind in BAD_INPUT else RunError)(failure.detail.rstrip())
            if finished:
                return
            time.sleep(POLL_SECONDS)


def _be_a_rank(spec: SiteSpec) -> None:
    _take_own_mig_instance(spec.settings.train)
    import torch

    from sitefold.site.worker import Connection, run_rank, start_logging

    if spec.settings.train.threads:
        torch.set_num_threads(spec.settings.train.threads)
    Connection.listener = print_plainly
    start_logging(spec.site)
    with _told_to_scripts(spec):
        run_rank(spec)
    sys.stdout.flush()


def _take_own_mig_instance(train: Train) -> None:
    """A launcher shows every rank all the instances, and each would take the first."""
    gpus = [] if train.device == "cpu" else visible_gpus()
    if any(map(is_mig, gpus)) and int(os.environ["WORLD_SIZE"]) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(os.environ["LOCAL_RANK"]) % len(gpus)]
        os.environ[BACKEND_VARIABLE] = "gloo"


@contextmanager
def _told_to_scripts(spec: SiteSpec) -> Iterator[None]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="sitefold-", suffix=".json") as file:
        file.write(spec.model_dump_json())
        file.flush()
        os.environ[SPEC_VARIABLE] = file.name
        yield
