"""How a run was last started and how it ended: what `status`, `attach` and `stop` need to find it again."""

import os
import socket
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic import BaseModel, Field, ValidationError

from sitefold.errors import InputError
from sitefold.files import read_json, write_json
from sitefold.runs import audit
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder, read_lines

FORMAT = 1
_NAME = "launch.json"
_DIED = "Its processes ended without a word, as when they are killed or the machine restarts. Go on with --resume."
_LAST_BYTES = 2**20


class Submission(BaseModel):
    """A job at a deployment's server."""

    kit: Path
    token: str  # stored before the job is sent: it finds the job if the submitter dies before it learns the id
    job_id: str | None = None
    patience: float  # seconds without an answer, after which a command stops following
    resumed: bool


class LaunchRecord(BaseModel):
    format: int = FORMAT
    host: str = Field(default_factory=socket.gethostname)
    pid: int = Field(default_factory=os.getpid)
    born: float = Field(default_factory=lambda: psutil.Process().create_time())  # tells a reused pid apart
    detached: bool = False
    first_event: int = 0  # the offset of this attempt's events
    submission: Submission | None = None  # until its outcome has been brought back

    def write(self, folder: RunFolder) -> None:
        write_json(folder.logs / _NAME, self.model_dump(mode="json"))

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        """None where no command left one, as when NVFlare's own started the run."""
        file = folder.logs / _NAME
        try:
            return cls.model_validate(read_json(file, FORMAT)) if file.exists() else None
        except ValidationError as error:
            raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}. Remove it.") from None

    def is_alive_here(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            same = self.host == socket.gethostname() and process.create_time() == self.born
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def open_submission(folder: RunFolder) -> Submission | None:
    """While there is one, only the server knows how the run stands."""
    record = LaunchRecord.read(folder)
    return record.submission if record else None


def store_submission(folder: RunFolder, submission: Submission | None) -> None:
    record = LaunchRecord.read(folder) or LaunchRecord()
    record.model_copy(update={"submission": submission}).write(folder)


def record_end(folder: RunFolder, status: str, error: str, bad_input: bool = False) -> None:
    """For a run whose server could not. Any other keeps its own ending."""
    if (result := folder.read_result())["status"] == "running":
        folder.amend_result(status=status, error=error, bad_input=bad_input)
        record = [] if "on_server" in result else read_lines(folder.audit)[0]
        if record and record[-1]["kind"] not in ("end", "fork"):
            audit.write_end(folder, status, result.get("rounds_completed", 0))


def final_result(folder: RunFolder) -> dict[str, Any]:
    """The result of a run that nothing holds any more."""
    result = folder.read_result()
    return result | {"status": "interrupted", "error": _DIED} if result["status"] == "running" else result


def end_event(folder: RunFolder) -> Event:
    result = final_result(folder)
    size = folder.events.stat().st_size if folder.events.exists() else 0
    latest = read_lines(folder.events, max(0, size - _LAST_BYTES))[0]
    own = [e for e in latest if isinstance(e, dict) and e["kind"] == "end" and e["error"] == result["error"]]
    bad_input = own[-1]["bad_input"] if own else result.get("bad_input", False)
    failed = result["status"] == "failed"
    return {"kind": "end", "status": result["status"], "error": result["error"], "bad_input": failed and bad_input}
