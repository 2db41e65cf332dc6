"""Finding a run again by its folder: looking at it, following it and stopping it."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sitefold.errors import InputError, RunError
from sitefold.launch.display import open_display
from sitefold.launch.folder_lock import report_if_possible
from sitefold.launch.watching import watch
from sitefold.runs.ending import end_event, final_result, record_end
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.following import new_events
from sitefold.runs.holders import Role, holder, stop_request
from sitefold.runs.launch_record import LaunchRecord, open_submission
from sitefold.runs.overview import Overview, overview
from sitefold.runs.tracker import Tracker

if TYPE_CHECKING:
    from sitefold.flare.remote_run import RemoteRun

_LOOK_EVERY = 0.2
_STOP_SECONDS = 180.0
_NO_RECORD = (
    "This run was submitted to a deployment, and its folder does not say which. "
    "Ask the server with `nvflare job list`; if the job has ended, go on with --resume."
)


def status(folder: RunFolder, kit: Path | None = None) -> Overview:
    """Its status is `unknown` if only a server can tell, and does not."""
    folder.read_result()
    try:
        with _at_server(folder, kit) as remote:
            if remote and (seen := remote.overview()):
                return _stored(folder, alive=True) | {"phase": seen} if isinstance(seen, str) else seen
        _check_not_elsewhere(folder)
    except RunError as error:
        return _stored(folder, alive=True) | {"status": "unknown", "error": str(error), "phase": None, "sites": {}}
    return _stored(folder, alive=holder(folder) is not None)


def attach(folder: RunFolder, kit: Path | None = None) -> None:
    """Returns and raises as the run's own command does."""
    folder.read_result()
    with open_display(quiet=False) as display, closing(_events(folder, kit)) as events:
        watch(events, folder, display)
    folder.check_completed()


def stop(folder: RunFolder, kit: Path | None = None) -> None:
    """Returns when the run has ended and its processes are gone."""
    folder.read_result()
    record = LaunchRecord.read(folder)
    with _at_server(folder, kit) as remote:
        stopped_there = bool(remote and remote.job_id())
        if remote and stopped_there:
            remote.stop()
    if not record and holder(folder) == "launcher":
        raise InputError("An older Sitefold runs this, which `stop` cannot reach. Press Ctrl-C where it runs.")
    _wait_until_free(folder, record, ask=not stopped_there)
    with _at_server(folder, kit) as remote:  # its submitter died in mid-upload
        if remote:
            remote.stop()
    _check_not_elsewhere(folder)
    if folder.read_result()["status"] == "running":
        record_end(folder, "interrupted", final_result(folder)["error"])
        report_if_possible(folder)


def catch_up(folder: RunFolder, kit: Path) -> None:
    """Bring a run back if it has ended at its server."""
    with _at_server(folder, kit) as remote:
        if remote:
            remote.look()


@contextmanager
def _at_server(folder: RunFolder, kit: Path | None) -> Iterator["RemoteRun | None"]:
    if not (submission := open_submission(folder)):
        yield None
        return
    from sitefold.flare.admin import Admin
    from sitefold.flare.remote_run import RemoteRun

    if not kit and not submission.kit.is_dir():
        raise InputError(
            f"The run was submitted with the admin kit {submission.kit}, which is gone. Give --on KIT_DIR."
        )
    with Admin(kit or submission.kit) as admin:
        yield RemoteRun(admin, folder, submission)


def _check_not_elsewhere(folder: RunFolder) -> None:
    result = folder.read_result()
    if result["status"] == "running" and result.get("on_server") and not LaunchRecord.read(folder):
        raise RunError(_NO_RECORD)


def _tracker(folder: RunFolder) -> Tracker:
    record = LaunchRecord.read(folder)
    tracker = Tracker(folder, record.first_event if record else 0)
    tracker.read()
    return tracker


def _stored(folder: RunFolder, alive: bool) -> Overview:
    return overview(folder, folder.read_result() if alive else final_result(folder), _tracker(folder))


def _events(folder: RunFolder, kit: Path | None) -> Generator[Event, None, None]:
    if not open_submission(folder):
        _check_not_elsewhere(folder)
        tracker = _tracker(folder)
        yield from (event for _, event in tracker.recent())
        batches, alive = new_events(folder, tracker.offset), True
        while alive and not open_submission(folder):  # its command may be about to submit it
            alive = holder(folder) is not None  # asked first: it may write its last events and go between two looks
            yield from (event for event in next(batches) if event["kind"] != "end")
            time.sleep(_LOOK_EVERY * alive)
    with _at_server(folder, kit) as remote:
        yield from remote.follow() if remote else [end_event(folder)]


def _wait_until_free(folder: RunFolder, record: LaunchRecord | None, ask: bool) -> None:
    deadline, asked = time.monotonic() + _STOP_SECONDS, set[Role]()
    try:
        while (role := holder(folder)) or (record and record.detached and record.is_alive_here()):
            if time.monotonic() > deadline:
                who = f" (process {record.pid} on {record.host})" if record and role != "server" else ""
                raise RunError(f"The run has not stopped in {_STOP_SECONDS:g} s. Is it suspended{who}?")
            if role and ask:
                _ask_to_stop(folder, role)  # each time: one that is just starting clears the requests
                asked.add(role)
            time.sleep(_LOOK_EVERY)
    finally:
        for role in asked:
            stop_request(folder, role).unlink(missing_ok=True)


def _ask_to_stop(folder: RunFolder, role: Role) -> None:
    try:
        stop_request(folder, role).touch()
    except OSError as error:
        raise InputError(f"Cannot write to {folder.path}: {error.strerror}. Stop it as its owner.") from None
