"""Finding a run again by its folder: looking at it, following it and stopping it."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sitefold.errors import InputError, RunError
from sitefold.launch.display import watch
from sitefold.launch.starting import report_if_possible
from sitefold.runs.events import Event, new_events
from sitefold.runs.folder import Role, RunFolder, holder, stop_request
from sitefold.runs.launch_record import LaunchRecord, Submission, end_event, final_result, open_submission, record_end
from sitefold.runs.overview import Overview, Tracker, overview

if TYPE_CHECKING:
    from sitefold.flare.deployment import RemoteRun

_LOOK_EVERY = 0.2
_STOP_SECONDS = 180.0


def status(folder: RunFolder, kit: Path | None = None) -> Overview:
    """The run's overview. Its status is `unknown` if only a server can tell, and does not."""
    try:
        with at_server(folder, kit) as remote:
            if remote and (seen := remote.overview()):
                return _stored(folder, alive=True) | {"phase": seen} if isinstance(seen, str) else seen
    except RunError as error:
        return _stored(folder, alive=True) | {"status": "unknown", "error": str(error), "phase": None, "sites": {}}
    return _stored(folder, alive=holder(folder) is not None)


def attach(folder: RunFolder, kit: Path | None = None) -> None:
    """Follow a run to its end, and return or raise as the run's own command does."""
    watch(_events(folder, kit), folder)


def stop(folder: RunFolder, kit: Path | None = None) -> None:
    """Stop a run, and wait until its processes are gone."""
    record = LaunchRecord.read(folder)
    with at_server(folder, kit) as remote:
        stopped_there = bool(remote and remote.job_id())
        if remote and stopped_there:
            remote.stop()
    _wait_until_free(folder, record, ask=not stopped_there)
    with at_server(folder, kit) as remote:  # its submitter died in mid-upload
        if remote:
            remote.stop()
    if folder.read_result()["status"] == "running":
        record_end(folder, "interrupted", final_result(folder)["error"])
        report_if_possible(folder)


@contextmanager
def at_server(folder: RunFolder, kit: Path | None) -> Iterator["RemoteRun | None"]:
    """The run at its deployment's server, or None if the folder here says all."""
    if not (submission := _submission(folder)):
        yield None
        return
    from sitefold.flare.deployment import Admin, RemoteRun

    if not (kit or submission.kit.is_dir()):
        raise InputError(f"The run was submitted with the kit {submission.kit}, which is gone. Give --on KIT_DIR.")
    with Admin(kit or submission.kit) as admin:
        yield RemoteRun(admin, folder, submission)


def _submission(folder: RunFolder) -> Submission | None:
    result = folder.read_result()
    if result["status"] == "running" and result.get("on_server") and not LaunchRecord.read(folder):
        raise RunError("The run's server is not recorded. If `nvflare job list` shows it ended, give --resume.")
    return open_submission(folder)


def _tracker(folder: RunFolder) -> Tracker:
    record = LaunchRecord.read(folder)
    tracker = Tracker(folder, record.first_event if record else 0)
    tracker.read()
    return tracker


def _stored(folder: RunFolder, alive: bool) -> Overview:
    return overview(folder, folder.read_result() if alive else final_result(folder), _tracker(folder))


def _events(folder: RunFolder, kit: Path | None) -> Generator[Event, None, None]:
    if not _submission(folder):
        tracker = _tracker(folder)
        yield from (event for _, event in tracker.recent())
        batches, alive = new_events(folder, tracker.offset), True
        while alive and not open_submission(folder):  # its command may be about to submit it
            alive = holder(folder) is not None  # asked first: it may write its last events and go between two looks
            yield from (event for event in next(batches) if event["kind"] != "end")
            time.sleep(_LOOK_EVERY * alive)
    with at_server(folder, kit) as remote:
        yield from remote.follow() if remote else [end_event(folder)]


def _wait_until_free(folder: RunFolder, record: LaunchRecord | None, ask: bool) -> None:
    deadline, asked = time.monotonic() + _STOP_SECONDS, set[Role]()
    try:
        while (role := holder(folder)) or (record and record.detached and record.is_alive_here()):
            if time.monotonic() > deadline:
                who = f" (process {record.pid} on {record.host})" if record and role != "server" else ""
                raise RunError(f"The run has not stopped in {_STOP_SECONDS:g} s. Is it suspended{who}?")
            if role and ask:
                stop_request(folder, role).touch()  # each time: one that is just starting clears the requests
                asked.add(role)
            time.sleep(_LOOK_EVERY)
    except OSError as error:
        raise InputError(f"Cannot write to {folder.path}: {error.strerror}. Stop it as its owner.") from None
    finally:
        for role in asked:
            stop_request(folder, role).unlink(missing_ok=True)
