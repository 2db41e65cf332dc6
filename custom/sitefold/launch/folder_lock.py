"""Choosing a run's folder, and holding it while the command runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sitefold.errors import SitefoldError
from sitefold.runs.admission import admit
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.settings.job import Job

PathLike = str | os.PathLike[str]


def choose_folder(job: Job, out: PathLike | None, resume: bool) -> RunFolder:
    if out := out or os.environ.get("SITEFOLD_OUT"):
        return RunFolder(Path(out).expanduser().resolve())
    return RunFolder.unnamed(Path.cwd(), job.name, resume)


@contextmanager
def locked_for_run(folder: RunFolder, job: Job, request: RunRequest) -> Iterator[RunRequest]:
    """Yield the request with the run's own id. However the block ends, result.json is not left at `running`."""
    if request.resume:
        folder.read_resumable()  # before the lock makes a folder of a mistyped name
    with folder.locked("launcher"):
        with folder.locked("server"):
            request = request.model_copy(update={"id": admit(folder, job, request)})
        try:
            yield request
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt)
            with suppress(SitefoldError):
                folder.abandon("interrupted" if stopped else "failed", "Interrupted." if stopped else str(error))
                if folder.metrics.exists():
                    from sitefold.report.page import write_report

                    write_report(folder.path)
            raise
