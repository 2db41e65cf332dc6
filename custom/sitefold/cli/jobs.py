"""`new` and `export`."""

import shlex
import shutil
from argparse import Namespace
from pathlib import Path

from sitefold.cli.arguments import overrides
from sitefold.config.job import SETTINGS_FILE, open_job
from sitefold.errors import InputError
from sitefold.flare.provisioning import flare_name
from sitefold.runs.job_copy import copy_files, copy_job, copy_server_files, own_code


def new(arguments: Namespace) -> None:
    job, folder = open_job(arguments.job, data_is_here=False), arguments.folder
    _make_empty(folder, job.app)
    copy_files(job, folder, flare_name(folder.resolve().name))
    copy_server_files(job, folder)
    quoted = shlex.quote(str(folder))
    print(f"Wrote {folder}. Its settings are in app/{SETTINGS_FILE}, and your code goes in app/custom/. Next:")
    print(f"  sitefold check {quoted}\n  sitefold run {quoted}")


def export(arguments: Namespace) -> None:
    job, folder = open_job(arguments.job, overrides(arguments), data_is_here=False), arguments.folder
    job.check_sites()
    if arguments.no_code and (files := own_code(job)):
        raise InputError(
            f"--no-code would leave out {', '.join(files)}. Make that code a package, install it at the server "
            "and at each site, and take it out of app/custom/."
        )
    _make_empty(folder, job.app)
    copy_job(job, folder, flare_name(job.name), portable=True)
    print(f"Wrote {folder}.")
    if arguments.no_code:
        shutil.rmtree(folder / "app/custom", ignore_errors=True)


def _make_empty(folder: Path, source: Path) -> None:
    if folder.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{folder} lies inside the job that would be copied. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Choose a new folder.")
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Choose another folder.") from None
