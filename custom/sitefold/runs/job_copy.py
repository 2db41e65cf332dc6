"""Writing a job out as a folder that stands on its own."""

import filecmp
import json
import shutil
from pathlib import Path

import tomli_w

from sitefold.config.job import BUNDLED, SETTINGS_FILE, Job
from sitefold.config.reading import as_table, read_json_object, read_text
from sitefold.errors import InputError
from sitefold.runs.folder import FORMAT

REQUEST_FILE = Path("config/run.json")
SERVER_FOLDER = "server"  # beside app/, which is all that NVFlare sends to the sites


def copy_tree(source: Path, target: Path, without: Path | None = None) -> None:
    """Copy a folder of a job, with real files for its links, and without what a run leaves in it."""

    def litter(parent: str, names: list[str]) -> list[str]:
        return [n for n in names if n in ("__pycache__", REQUEST_FILE.name) or _is(Path(parent, n), without)]

    shutil.copytree(source, target, ignore=litter, copy_function=_copy_file, dirs_exist_ok=True)
    for inner in (target, *target.rglob("*/")):
        inner.chmod(inner.stat().st_mode | 0o700)  # copytree copies the modes of a read-only install


def copy_files(job: Job, folder: Path, name: str, without: Path | None = None) -> None:
    """Copy the job's app as it is, and write its meta.json."""
    meta_file = job.app.parent / "meta.json"
    has_meta = meta_file.exists() and job.app.name == "app"
    meta = read_json_object(meta_file, repeats_allowed=True) if has_meta else {}
    for file in job.app.glob("config/config_fed_*.json"):
        read_text(file)  # NVFlare parses these, with no limit of its own
    # A job with its own NVFlare configuration and no custom/ stays without: sites may forbid shipped code.
    complete = (job.app / "config/config_fed_server.json").exists()
    for source in (job.app,) if complete else (BUNDLED / "app", job.app):
        for part in ("config", "custom"):
            if (source / part).is_dir():
                copy_tree(source / part, folder / "app" / part, without)
    meta = {"min_clients": 1} | meta | {"name": name, "deploy_map": {"app": ["@ALL"]}}
    (folder / "meta.json").write_text(json.dumps(meta, indent=2) + "\n", "utf-8")


def copy_server_files(job: Job, folder: Path) -> None:
    """Copy the files that only the server gets, if the job has any."""
    if (source := job.app.parent / SERVER_FOLDER).is_dir():
        shutil.copytree(source, folder / SERVER_FOLDER, copy_function=_copy_file)


def _checkpoint(job: Job) -> Path | None:
    named = job.settings.model.checkpoint
    return Path(named) if named and Path(named).is_file() else None


def _is(path: Path, file: Path | None) -> bool:
    return file is not None and path.is_file() and path.samefile(file)


def _copy_file(source: str, target: str) -> None:
    if not Path(source).is_file():
        raise InputError(f"{source} is a pipe, a device or a broken link. A job holds only plain files: remove it.")
    shutil.copyfile(source, target)


def own_code(job: Job) -> list[str]:
    """The names of the job's own files and folders of code."""
    files = (path for path in job.code.glob("*") if not _is(path, _checkpoint(job)))
    return sorted(path.name for path in files if path.name not in ("README.md", "__pycache__"))


def changed_code(job: Job, copy: Path) -> list[str]:
    """The names of the Python files that differ from those in a copy of the job."""
    files = [file.relative_to(job.app) for file in sorted(job.code.rglob("*.py"))]
    same = filecmp.cmpfiles(job.app, copy / "app", files, shallow=False)[0]
    return [file.name for file in files if file not in same]


def copy_job(job: Job, folder: Path, name: str | None = None, portable: bool = False) -> None:
    """Write the job's files and its settings as they stand.

    `model.checkpoint` is never in the app. `portable` takes it along for the server, and else it is named where it is.
    """
    checkpoint = _checkpoint(job)
    copy_files(job, folder, name or job.name, without=checkpoint)
    app = folder / "app"
    table = as_table(job.settings)
    for owner, scope in {"job": table, **table.get("sites", {})}.items():
        if (value := scope.get("deepspeed", {}).get("config")) and Path(value).is_file():
            scope["deepspeed"]["config"] = _carry(Path(value), owner, job.app.resolve() / "config", app / "config")
    if checkpoint and portable:
        table["model"]["checkpoint"] = f"{SERVER_FOLDER}/{checkpoint.name}"
        (folder / SERVER_FOLDER).mkdir(exist_ok=True)
        shutil.copyfile(checkpoint, folder / SERVER_FOLDER / checkpoint.name)
    (app / SETTINGS_FILE).write_text(tomli_w.dumps({"format": FORMAT} | table), "utf-8")


def _carry(file: Path, owner: str, old_config: Path, new_config: Path) -> str:
    if file.is_relative_to(old_config):
        return str(file.relative_to(old_config))
    shutil.copyfile(file, new_config / f"{owner}-{file.name}")
    return f"{owner}-{file.name}"
