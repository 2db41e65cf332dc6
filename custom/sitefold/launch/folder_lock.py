"""Choosing a run's folder, and holding it while the command runs."""

import os
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sitefold.errors import InputError, RunError, SitefoldError
from sitefold.runs.admission import admit
from sitefold.runs.ending import record_end
from sitefold.runs.folder import RunFolder
from sitefold.runs.holders import STOPPED, stop_request
from sitefold.runs.launch_record import LaunchRecord, open_submission
from sitefold.runs.request import RunRequest
from sitefold.settings.job import Job

PathLike = str | os.PathLike[str]
_LOOK_EVERY = 0.25


def choose_folder(job: Job, out: PathLike | None, resume: bool, suffix: str = "") -> RunFolder:
    if out := out or os.environ.get("SITEFOLD_OUT"):
        return RunFolder(Path(out).expanduser().resolve())
    return RunFolder.unnamed(Path.cwd(), job.name + suffix, resume)


@contextmanager
def locked_for_run(folder: RunFolder, job: Job, request: RunRequest, detached: bool = False) -> Iterator[RunRequest]:
    """Yield the request with the run's own id.

    However the block ends, result.json is left at `running` only if the run may be going on at a server.
    """
    if request.resume:
        folder.read_resumable()  # before the lock makes a folder of a mistyped name
    with folder.locked("launcher"):
        if open_submission(folder):
            raise InputError(f"{folder.path} holds a run that may still be running at its server. {_rejoin(folder)}")
        with folder.locked("server"):
            request = request.model_copy(update={"id": admit(folder, job, request)})
        asked_to_stop = threading.Event()
        try:
            LaunchRecord(detached=detached, first_event=folder.end_of_events()).write(folder)
            with _heeding_stop(folder, asked_to_stop):
                yield request
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt)
            cause = STOPPED if asked_to_stop.is_set() and stopped else "Interrupted." if stopped else str(error)
            if open_submission(folder):
                raise RunError(f"{cause} The job may go on at the server. {_rejoin(folder)}") from error
            with suppress(SitefoldError):
                record_end(folder, "interrupted" if stopped else "failed", cause, isinstance(error, InputError))
            report_if_possible(folder)
            raise


def report_if_possible(folder: RunFolder) -> None:
    if folder.metrics.exists():
        from sitefold.report.page import write_report

        with suppress(SitefoldError):
            write_report(folder.path)


def _rejoin(folder: RunFolder) -> str:
    return f"`sitefold attach {shlex.quote(str(folder.path))}` follows it and brings it back; `stop` ends it."


@contextmanager
def _heeding_stop(folder: RunFolder, asked: threading.Event) -> Iterator[None]:
    """`sitefold stop` then acts as Ctrl-C. Where that would not reach this thread, the server is asked instead."""
    request, over = stop_request(folder, "launcher"), threading.Event()
    interruptible = threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT))

    def look_out() -> None:
        while not over.wait(_LOOK_EVERY):
            if request.exists():
                asked.set()
                if interruptible:
                    return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                stop_request(folder, "server").touch()
        return None

    request.unlink(missing_ok=True)
    threading.Thread(target=look_out, daemon=True).start()
    try:
        yield
    finally:
        over.set()
