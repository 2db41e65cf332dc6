"""A run on a deployment that others operate. The server keeps the run's folder, and a copy is brought back."""

import shutil
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

from sitefold.errors import InputError, RunError, SitefoldError
from sitefold.files import replacing
from sitefold.flare.admin import Admin, JobState
from sitefold.flare.context import DOWNLOAD_FOLDER, REFUSAL_FILE
from sitefold.flare.staging import stage
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder, read_lines
from sitefold.runs.request import RunRequest
from sitefold.settings.job import Job, in_order
from sitefold.settings.schema import FederationSettings

_LOOK_EVERY = 0.5
_STOP_SECONDS = 60.0


def wait_for_sites(
    admin: Admin, federation: FederationSettings, count: int | None, earlier: Sequence[str]
) -> list[str]:
    """NVFlare sends a job only to the sites that are connected when it starts."""
    wanted = len(earlier) or count or federation.min_sites or federation.sites_per_round or 1

    def usable(connected: list[str]) -> list[str]:
        return [site for site in connected if not earlier or site in earlier]

    sites = usable(admin.wait_for_sites(lambda connected: len(usable(connected)) >= wanted, federation.site_timeout))
    needed = (federation.min_sites or wanted) if earlier else wanted
    if len(sites) < needed:
        absent = "".join(f" {site} is missing." for site in earlier if site not in sites)
        raise RunError(
            f"The run needs {needed} site(s), and {len(sites)} are connected: {', '.join(sites) or 'none'}.{absent} "
            "Start the others, or ask for fewer with federation.min_sites or --sites."
        )
    return list(earlier) or in_order(sites)


def run_on_deployment(admin: Admin, job: Job, folder: RunFolder, request: RunRequest) -> Generator[Event, None, None]:
    with tempfile.TemporaryDirectory(prefix="sitefold-") as scratch:
        job_id = admin.submit(stage(job, request, Path(scratch), portable=True))
        folder.amend_result(on_server=True)  # so that no new run takes this folder, and with it the id
        yield {
            "kind": "note",
            "text": f"Submitted as NVFlare job {job_id}. The server keeps it as sitefold/{request.id}.",
        }
        try:
            state, offset = yield from _follow(admin, job_id, job.settings.federation.site_timeout)
        except (KeyboardInterrupt, GeneratorExit):
            with suppress(SitefoldError):
                _stop(admin, job_id)
                _bring_back(admin.download(job_id, Path(scratch)), folder)
            raise
        if state.status in ("FINISHED:FAILED_TO_RUN", "FINISHED:CAN_NOT_SCHEDULE"):
            folder.amend_result(on_server=request.resume)
            raise RunError(f"The job did not start. {state.describe()}.")
        download = admin.download(job_id, Path(scratch))
        if (download / REFUSAL_FILE).exists():
            folder.amend_result(on_server=request.resume)
            raise InputError(f"The server refused the run: {(download / REFUSAL_FILE).read_text('utf-8')}")
        if not _bring_back(download, folder):
            raise RunError(f"The server's job ended with no run to download. {state.describe()}. Go on with --resume.")
    # The job ends too soon after its last events for them to be asked for.
    yield from read_lines(folder.events, offset)[0] or read_lines(folder.events)[0][-1:]


def _follow(admin: Admin, job_id: str, patience: float) -> Generator[Event, None, tuple[JobState, int]]:
    offset, told, last_contact = 0, set[str](), time.monotonic()
    while True:
        try:
            state = admin.job(job_id)
        except RunError as error:
            if time.monotonic() - last_contact > patience:
                raise RunError(f"{error} The job may still be running; if it has ended, go on with --resume.") from None
            with suppress(RunError):
                admin.reconnect()
            continue
        last_contact = time.monotonic()
        for text in [state.waiting and state.waiting.partition(": ")[2], *state.refusals]:
            if text and text not in told and text != "scheduled":
                told.add(text)
                yield {"kind": "note", "text": f"NVFlare: {text}"}
        if state.finished:
            return state, offset
        events, offset = admin.events(job_id, offset)
        yield from (event for event in events if event["kind"] != "end")
        time.sleep(_LOOK_EVERY)


def _stop(admin: Admin, job_id: str) -> None:
    admin.abort(job_id)
    deadline = time.monotonic() + _STOP_SECONDS
    while not admin.job(job_id).finished and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)


def _bring_back(download: Path, folder: RunFolder) -> bool:
    """result.json comes last, so that it never describes files that are not here."""
    theirs = RunFolder(download / DOWNLOAD_FOLDER)
    if not theirs.result.exists():
        return False
    folder.empty_job()
    for replaced in (folder.tensorboard, folder.checkpoints):
        shutil.rmtree(replaced, ignore_errors=True)
    for file in sorted(theirs.path.rglob("*"), key=lambda file: file == theirs.result):
        if file.is_file():
            with replacing(folder.path / file.relative_to(theirs.path)) as scratch:
                shutil.move(file, scratch)
    return True
