"""A run at a deployment's server, seen from its folder here. Any number of commands may follow it, stop it and
bring it back, and `result.json` here stays at `running` until one of them has the server's word on its end."""

import shutil
import tempfile
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from sitefold.errors import RunError
from sitefold.files import replacing
from sitefold.flare.admin import Admin, JobState
from sitefold.flare.context import DOWNLOAD_FOLDER, REFUSAL_FILE
from sitefold.runs.ending import end_event, record_end
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder, read_lines
from sitefold.runs.holders import holder
from sitefold.runs.launch_record import Submission, open_submission, store_submission
from sitefold.runs.overview import Overview

_LOOK_EVERY = 0.5
_LONGEST_PAUSE = 5.0
_QUEUED_SECONDS = 30.0
_CHANGE_SECONDS = 30.0  # for a job that is starting or ending, and so cannot be asked
_DEPLOY_SECONDS = 60.0
_STOP_SECONDS = 300.0
_WAITS = {
    "UPLOADING": "the job is on its way to the server",
    "SUBMITTED": "the job waits in the server's queue",
    "DISPATCHED": "the job is on its way to the sites",
}


class RemoteRun:
    def __init__(self, admin: Admin, folder: RunFolder, submission: Submission) -> None:
        self._admin, self._folder, self._submission = admin, folder, submission

    def job_id(self) -> str | None:
        """None if the job has not arrived."""
        self._submission.job_id = self._submission.job_id or self._admin.find(self._submission.token)
        return self._submission.job_id

    def look(self) -> JobState | None:
        """The job's state, or None when it is over and the folder here says how."""
        sending = holder(self._folder)  # asked first: its job may arrive between the two looks
        if not self._is_open():
            return None
        if not (job_id := self.job_id()):
            if sending:
                return JobState({"status": "UPLOADING"})
            self.never_began("The job never reached the server. Give the command again.")
        elif not (state := self._admin.job(job_id)).finished:
            return state
        else:
            with FileLock(self._folder.path / ".download.lock"):
                if self._is_open():
                    self._settle(job_id, state)
        return None

    def follow(self) -> Generator[Event, None, None]:
        offset, told, began = 0, set[str](), time.monotonic()
        while state := self._look_patiently():
            asked = time.monotonic()
            queued = state.status == "SUBMITTED" and asked - began > _QUEUED_SECONDS
            for text in [state.waiting, *state.refusals, queued and _WAITS["SUBMITTED"]]:
                if text and text not in told:
                    told.add(text)
                    yield {"kind": "note", "text": f"NVFlare: {text}", "queued": state.status == "SUBMITTED"}
            for after, event in self._admin.bulletin(self._submission.job_id).get("events", ()):
                if after > offset:
                    offset = after
                    yield event
            # Less often as the run grows long, and never so often that a slow link is kept busy.
            now = time.monotonic()
            time.sleep(min(max(_LOOK_EVERY, (now - began) / 120, 2 * (now - asked)), _LONGEST_PAUSE))
        yield from self._last_events(offset)
        yield end_event(self._folder)

    def overview(self) -> Overview | str | None:
        """The server's own, or what the job is waiting for. None when it is over and the folder here says how."""
        deadline = time.monotonic() + _CHANGE_SECONDS
        while state := self.look():
            if state.status != "RUNNING":
                return state.waiting or _WAITS.get(state.status, state.describe())
            seen = self._admin.bulletin(self._submission.job_id).get("overview")
            if seen and seen["status"] == "running":
                return dict(seen)
            if time.monotonic() > deadline:
                return "NVFlare is starting or ending the job"
            time.sleep(_LOOK_EVERY)
        return None

    def stop(self) -> None:
        began, asked = time.monotonic(), False
        while state := self._look_patiently():
            if not self._submission.job_id:
                return self.never_began("Interrupted.", status="interrupted")
            waited = time.monotonic() - began
            # NVFlare would start a job that is being deployed all the same.
            if not asked and (state.status != "DISPATCHED" or waited > _DEPLOY_SECONDS):
                with suppress(RunError):  # the job may be just ending
                    self._admin.abort(self._submission.job_id)
                    asked = True
            if waited > _STOP_SECONDS:
                raise RunError(f"The job has not stopped yet. {state.describe()}.")
            time.sleep(_LOOK_EVERY)
        return None

    def never_began(self, error: str, status: str = "failed", bad_input: bool = False) -> None:
        self._folder.amend_result(on_server=self._submission.resumed)
        self._close(status, error, bad_input)

    def _is_open(self) -> bool:
        stored = open_submission(self._folder)
        return stored is not None and stored.token == self._submission.token

    def _look_patiently(self) -> JobState | None:
        failing_since = None
        while True:
            try:
                if failing_since:
                    self._admin.reconnect()
                return self.look()
            except RunError:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > self._submission.patience:
                    raise
                time.sleep(_LOOK_EVERY)

    def _settle(self, job_id: str, state: JobState) -> None:
        status = "interrupted" if state.status == "FINISHED:ABORTED" else "failed"
        if state.lost:
            return self._close("interrupted", f"{state.lost} Go on with --resume.")
        if not state.started:
            return self.never_began(f"The job did not start. {state.describe()}.", status)
        with tempfile.TemporaryDirectory(prefix="sitefold-") as scratch:
            download = self._admin.download(job_id, Path(scratch))
            if (download / REFUSAL_FILE).exists():
                refusal = (download / REFUSAL_FILE).read_text("utf-8")
                return self.never_began(f"The server refused the run: {refusal}", bad_input=True)
            _bring_back(RunFolder(download / DOWNLOAD_FOLDER), self._folder)
        error = f"The server's job ended with no run to download. {state.describe()}. Go on with --resume."
        return self._close(status, error)

    def _close(self, status: str, error: str, bad_input: bool = False) -> None:
        """A result that was brought back has its own ending, and keeps it."""
        record_end(self._folder, status, error, bad_input)
        store_submission(self._folder, None)

    def _last_events(self, offset: int) -> list[Event]:
        """The job ends too soon after these for them to be asked for."""
        if "on_server" in self._folder.read_result():  # nothing was brought back
            return []
        events = read_lines(self._folder.events, offset)[0]
        starts = [number for number, event in enumerate(events) if event["kind"] == "start"]
        return [event for event in events[max(starts, default=0) :] if event["kind"] != "end"]


def _bring_back(theirs: RunFolder, folder: RunFolder) -> None:
    """result.json comes last, so that it never describes files that are not here."""
    if not theirs.result.exists():
        return
    folder.empty_job()
    for replaced in (folder.tensorboard, folder.checkpoints):
        shutil.rmtree(replaced, ignore_errors=True)
    for file in sorted(theirs.path.rglob("*"), key=lambda file: file == theirs.result):
        if file.is_file():
            with replacing(folder.path / file.relative_to(theirs.path)) as scratch:
                shutil.move(file, scratch)
