"""What the command that starts a run tells the server beside the job's settings."""

import os
import uuid
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from sitefold.files import read_json, write_json
from sitefold.runs.folder import Purpose, RunFolder
from sitefold.runs.job_copy import REQUEST_FILE

RunId = Annotated[str, Field(pattern=r"^[\w-]+$")]


class Fork(BaseModel):
    """Where a run that began at another's round came from."""

    format: Literal[1] = 1
    round: int
    ancestors: list[RunId] = Field(min_length=1)  # its parent first

    def write(self, folder: RunFolder) -> None:
        write_json(folder.fork, self.model_dump())

    @classmethod
    def read(cls, folder: RunFolder) -> "Fork | None":
        return cls.model_validate(read_json(folder.fork, 1)) if folder.fork.exists() else None


class RunRequest(BaseModel):
    format: Literal[1] = 1
    id: RunId = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    name: str | None = None  # the job's, where NVFlare's rules for names would not take it
    purpose: Purpose = "training"
    resume: bool = False
    fork: Fork | None = None  # on a deployment, each party copies what it holds of the parent
    sites: list[str] | None = None  # None: whoever is connected
    seen_directly: bool = False  # the command reads the server's folder, and needs no copy to download

    def write(self, app: Path) -> None:
        write_json(app / REQUEST_FILE, self.model_dump())

    @classmethod
    def read(cls, app: Path) -> "RunRequest":
        """NVFlare's own commands bring no request; SITEFOLD_RESUME=1 then asks to resume."""
        if (app / REQUEST_FILE).exists():
            return cls.model_validate(read_json(app / REQUEST_FILE, 1))
        return cls(resume=os.environ.get("SITEFOLD_RESUME") == "1")
