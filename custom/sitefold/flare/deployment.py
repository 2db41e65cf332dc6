"""Submitting a run to a deployment that others operate."""

import tempfile
import uuid
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

from sitefold.errors import InputError, RunError
from sitefold.flare.admin import Admin
from sitefold.flare.remote_run import RemoteRun
from sitefold.flare.staging import add_token, stage
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.launch_record import Submission, open_submission, store_submission
from sitefold.runs.request import Fork, RunRequest
from sitefold.settings.job import Job, in_order
from sitefold.settings.schema import FederationSettings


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
    earlier = folder.read_result()
    if earlier.get("on_server") is False:  # it was stopped in the queue, say: the server has nothing to resume
        request = request.model_copy(update={"resume": False})
    request = request.model_copy(update={"fork": Fork.read(folder)})
    patience = job.settings.federation.site_timeout
    submission = Submission(kit=admin.kit, token=uuid.uuid4().hex, patience=patience, resumed=request.resume)
    remote = RemoteRun(admin, folder, submission)
    with tempfile.TemporaryDirectory(prefix="sitefold-") as scratch:
        # After its first round a run has no more use for model.checkpoint.
        staged = stage(job, request, Path(scratch), portable=not earlier["rounds_completed"])
        add_token(staged, submission.token)
        folder.amend_result(on_server=True)  # so that no new run takes this folder, and with it the id
        store_submission(folder, submission)
        try:
            submission.job_id = admin.submit(staged)
        except InputError as refusal:
            remote.never_began(str(refusal), bad_input=True)
            raise
        except RunError as error:  # the job may have arrived, and only the answer be lost
            with suppress(RunError):
                if not remote.job_id():
                    remote.never_began(str(error))
            if not submission.job_id:
                raise
    store_submission(folder, submission)
    text = f"Submitted as NVFlare job {submission.job_id}. The server keeps it as sitefold/{request.id}."
    yield {"kind": "note", "text": text}
    yield from remote.follow()


def stop_on_deployment(admin: Admin, folder: RunFolder) -> None:
    if submission := open_submission(folder):
        RemoteRun(admin, folder, submission).stop()
