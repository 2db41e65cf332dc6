"""An admin session with an NVFlare server, whose failures come as Sitefold's errors."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from nvflare.fuel.flare_api.api_spec import AuthenticationError, AuthorizationError, InvalidJobDefinition, JobNotFound
from nvflare.fuel.flare_api.flare_api import new_secure_session

from sitefold.errors import InputError, RunError
from sitefold.flare.bulletin import STATS_GROUP
from sitefold.flare.slow_links import allow_slow_admin
from sitefold.flare.staging import TOKEN_KEY

_LOOK_EVERY = 0.25
_SESSION_LOGGERS = ("nvflare", "AdminAPI", "CoreCell", "Cell")


class Admin:
    def __init__(self, kit: Path, patience: float = 10.0) -> None:
        """`kit` is an admin start-up kit, or the startup/ folder in it."""
        self.kit = kit.resolve().parent if (kit / "fed_admin.json").is_file() else kit.resolve()
        config = self.kit / "startup/fed_admin.json"
        if not config.is_file():
            raise InputError(f"--on {kit}: give sim, poc, or an admin start-up kit, which has startup/fed_admin.json.")
        self._settings = json.loads(config.read_text("utf-8"))["admin"]
        for name in _SESSION_LOGGERS:  # each failed call is also raised
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._connect(patience)

    def _connect(self, patience: float) -> None:
        with self._explained("connect to"), redirect_stdout(None):
            self._session = new_secure_session(self._settings.get("username", ""), str(self.kit), timeout=patience)
        allow_slow_admin(self._session)

    def reconnect(self) -> None:
        self.close()
        self._connect(10.0)

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        server = f"the server at {self._settings.get('host')}:{self._settings.get('port')}"
        try:
            yield
        except (AuthenticationError, AuthorizationError, InvalidJobDefinition) as error:
            raise InputError(f"Cannot {doing} {server}, which refuses: {error}. Check the kit and its role.") from None
        except Exception as error:  # NVFlare's have no common base
            raise RunError(f"Cannot {doing} {server}: {error}. Is it running?") from None

    def sites(self) -> list[str]:
        with self._explained("ask"):
            return [client.name for client in self._session.get_connected_client_list()]

    def wait_for_sites(self, enough: Callable[[list[str]], bool], seconds: float) -> list[str]:
        """Those connected when there are enough, or when the time is up."""
        deadline = time.monotonic() + seconds
        while not enough(sites := self.sites()) and time.monotonic() < deadline:
            time.sleep(_LOOK_EVERY)
        return sites

    def submit(self, folder: Path) -> str:
        with self._explained("submit the job to"):
            return str(self._session.submit_job(str(folder)))

    def find(self, token: str) -> str | None:
        """The id of the job that was staged with this token."""
        with self._explained("ask"):
            jobs = self._session.list_jobs(detailed=True)
            return next((job["job_id"] for job in jobs if job.get(TOKEN_KEY) == token), None)

    def job(self, job_id: str) -> "JobState":
        with self._explained("ask"):
            try:
                meta = self._session.get_job_meta(job_id)
            except JobNotFound:
                return JobState({"status": "GONE"}, lost=f"The server no longer has the job {job_id}.")
            # NVFlare gives a job that died with its server as running, for good.
            if meta["status"] == "RUNNING" and self._restarted_since(datetime.fromisoformat(meta["start_time"])):
                return JobState(
                    meta, lost="The server was restarted, which ended the job. Its finished rounds are kept there."
                )
            return JobState(meta)

    def _restarted_since(self, moment: datetime) -> bool:
        return bool(self._session.get_system_info().server_info.start_time > moment.timestamp())

    def bulletin(self, job_id: str | None) -> dict[str, Any]:
        """Empty while the job is starting or ending."""
        with suppress(Exception):
            return dict(self._session.show_stats(job_id, "server")["server"][STATS_GROUP])
        return {}

    def abort(self, job_id: str) -> None:
        with self._explained("stop the job at"):
            self._session.abort_job(job_id)

    def download(self, job_id: str, folder: Path) -> Path:
        with self._explained("download the run from"):
            return Path(self._session.download_job_result(job_id, str(folder))) / "workspace"

    def close(self) -> None:
        with suppress(Exception):
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class JobState:
    def __init__(self, meta: dict[str, Any], lost: str | None = None) -> None:
        self.status: str = meta["status"]
        self.lost = lost  # why the server will never have an outcome to download
        self.finished = self.status.startswith("FINISHED") or lost is not None
        self.started = bool(meta.get("start_time")) and self.status != "FINISHED:FAILED_TO_RUN"
        # Why NVFlare has not started the job, or why a party would not take it.
        reason = (meta.get("schedule_history") or [""])[-1].partition(": ")[2]
        self.waiting: str | None = reason if self.status == "SUBMITTED" and reason != "scheduled" else None
        self.refusals: list[str] = [line for line in meta.get("job_deploy_detail") or () if not line.endswith(": OK")]

    def describe(self) -> str:
        return "; ".join([f"NVFlare gives the job as {self.status}", *filter(None, [self.waiting]), *self.refusals])
