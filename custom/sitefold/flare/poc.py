"""A run in a POC of its own: a server and sites as separate processes, over TLS, gone when the run ends."""

import subprocess
import time
from collections.abc import Generator
from pathlib import Path

import tomli_w

from sitefold.errors import RunError
from sitefold.flare.admin import Admin
from sitefold.flare.context import POC_RUN_FOLDER, POC_START_FOLDER
from sitefold.flare.provisioning import SERVER, provision
from sitefold.flare.staging import ended_early, stage
from sitefold.processes import ProcessTree, reserve_port
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.following import follow
from sitefold.runs.request import RunRequest
from sitefold.settings.job import Job
from sitefold.settings.schema import Share
from sitefold.site.supervisor import EXIT_GRACE

_START_SECONDS = 120.0
_ASK_EVERY = 2.0


def run_in_poc(job: Job, folder: RunFolder, request: RunRequest) -> Generator[Event, None, None]:
    sites, log = request.sites or [], folder.logs / "nvflare.log"
    offset = folder.end_of_events()
    yield {"kind": "note", "text": f"Starting a POC: a server and {len(sites)} site(s), over TLS."}
    with ProcessTree() as tree, reserve_port() as port:
        kits = provision(tree.scratch, sites, port.getsockname()[1])
        # The run's folder and the sites' states lie outside the kits, so that a later POC can resume.
        server = kits.start(SERVER, tree, log, {"SITEFOLD_OUT": str(folder.path)})
        places = {POC_RUN_FOLDER: str(folder.path), POC_START_FOLDER: str(Path.cwd())}
        # All the sites are the user's own.
        everything = {key: True for key, field in Share.model_fields.items() if field.annotation is bool}
        for site in sites:
            (kits.root / site / "local/sitefold.toml").write_text(tomli_w.dumps({"share": everything}), "utf-8")
            kits.start(site, tree, folder.logs / f"nvflare-{site}.log", places)
        with Admin(kits.admin, _START_SECONDS) as admin:
            connected = admin.wait_for_sites(lambda connected: len(connected) == len(sites), _START_SECONDS)
            if len(connected) < (job.settings.federation.min_sites or len(sites)):
                absent = ", ".join(site for site in sites if site not in connected)
                raise RunError(f"The POC's {absent} did not start. NVFlare's logs are in {folder.logs}.")
            job_id = admin.submit(stage(job, request.model_copy(update={"seen_directly": True}), tree.scratch))
            yield from follow(folder, offset, _Lookout(admin, job_id, server, log).trouble)
            if job.outlives_run(sites) and folder.read_result()["status"] == "completed":
                deadline = time.monotonic() + EXIT_GRACE + 10
                while not admin.job(job_id).finished and time.monotonic() < deadline:
                    time.sleep(0.25)


class _Lookout:
    """The run is written by a job process that the server starts. Either may die."""

    def __init__(self, admin: Admin, job_id: str, server: subprocess.Popen[bytes], log: Path) -> None:
        self._admin, self._job_id, self._server, self._log = admin, job_id, server, log
        self._asked = time.monotonic()

    def trouble(self) -> str | None:
        if self._server.poll() is not None:
            return ended_early("The server", self._log)
        if time.monotonic() - self._asked < _ASK_EVERY:
            return None
        try:
            state = self._admin.job(self._job_id)
        except RunError:  # a busy server; a dead one shows above
            return None
        finally:
            self._asked = time.monotonic()
        return ended_early(f"{state.describe()}. It", self._log) if state.finished else None
