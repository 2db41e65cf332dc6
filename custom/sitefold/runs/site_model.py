"""A site's own whole model, in one file with all that `predict` and `evaluate` need but the job's own code."""

import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sitefold.config.job import Job
from sitefold.config.reading import as_table
from sitefold.config.resuming import fingerprint
from sitefold.config.schema import DeepSpeed, Settings
from sitefold.data.target_scale import in_own_unit
from sitefold.errors import InputError, RunError, StateError
from sitefold.files import PRIVATE, check_format, write_error
from sitefold.protocol.messages import HandOver
from sitefold.protocol.rules import Rules
from sitefold.runs.checkpoints import load_notes, save_tensors
from sitefold.runs.job_copy import own_code
from sitefold.tensors import Weights

FORMAT = 1


class SiteNotes(BaseModel):
    """Under `site` in the file's notes, beside the round and the schema that a run's model has too."""

    format: int = FORMAT
    name: str
    index: int
    count: int
    run: str
    rules: Rules
    settings: dict[str, Any]  # as they applied at this site
    fingerprint: dict[str, Any]


def save_site_model(folder: Path, weights: Weights, site: str, settings: Settings, app: Path, task: HandOver) -> None:
    """Write the files that the server names into the site's folder."""
    job, schema = Job("", app, settings), task.data_schema
    own = SiteNotes(
        name=site,
        index=task.run.site_index,
        count=task.run.site_count,
        run=task.run.id,
        rules=task.run.rules,
        settings=as_table(settings.model_copy(update={"deepspeed": DeepSpeed()})),  # its file may go with the job
        fingerprint={key: value for key, value in fingerprint(job).items() if key.startswith("data.path")},
    )
    notes = {"round": task.model_round, **(schema.to_notes() if schema else {}), "site": own.model_dump()}
    try:
        _copy_code(job, folder / job.code.name)
        for name in task.files:
            save_tensors(folder / name, in_own_unit(weights, schema), notes, PRIVATE)
    except RunError as error:
        raise StateError(str(error)) from None


def _copy_code(job: Job, copy: Path) -> None:
    """NVFlare removes a finished job's files."""
    if not own_code(job):
        return
    try:
        shutil.rmtree(copy, ignore_errors=True)
        for file in job.code.rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                (target := copy / file.relative_to(job.code)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
    except OSError as error:
        raise write_error(copy, error) from error


def read_site_notes(file: Path) -> SiteNotes:
    if not (own := load_notes(file).get("site")):
        raise InputError(f"{file} is not a site's own model. Give the folder of its run.")
    check_format(file, own.get("format"), FORMAT)
    try:
        return SiteNotes.model_validate(own)
    except ValidationError as error:
        raise InputError(f"{file} is damaged: its notes lack `{error.errors()[0]['loc'][0]}`.") from None
