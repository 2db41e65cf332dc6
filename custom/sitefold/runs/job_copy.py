"""Writing a job out as a folder that stands on its own."""

import filecmp
import json
import shutil
from pathlib import Path

import tomli_w

from sitefold.errors import InputError
from sitefold.settings.job import BUNDLED, SETTINGS_FILE, Job
from sitefold.settings.json_file import read_json_object
from sitefold.settings.limits import read_text
from sitefold.settings.reading import as_table

REQUEST_FILE = Path("config/run.json")


def copy_files(job: Job, folder: Path, name: str) -> None:
    """The job's files as they are, with real files for its links."""
    meta_file = job.app.parent / "meta.json"
    has_meta = meta_file.exists() and job.app.name == "app"
    meta = read_json_object(meta_file, repeats_allowed=True) if has_meta else {}
    for file in job.app.glob("config/config_fed_*.json"):
        read_text(file)  # NVFlare parses these, with no limit of its own
    app = folder / "app"
    litter = shutil.ignore_patterns("__pycache__", REQUEST_FILE.name)
    # A job with its own NVFlare configuration and no custom/ stays without: sites may forbid shipped code.
    complete = (job.app / "config/config_fed_server.json").exists()
    for source in (job.app,) if complete else (BUNDLED / "app", job.app):
        for part in ("config", "custom"):
            if (source / part).is_dir():
                shutil.copytree(source / part, app / part, ignore=litter, copy_function=_copy_file, dirs_exist_ok=True)
                for inner in (app, *app.rglob("*/")):
                    inner.chmod(inner.stat().st_mode | 0o700)  # copytree copies the modes of a read-only install
    meta = {"min_clients": 1} | meta | {"name": name, "deploy_map": {"app": ["@ALL"]}}
    (folder / "meta.json").write_text(json.dumps(meta, indent=2) + "\n", "utf-8")


def _copy_file(source: str, target: str) -> None:
    if not Path(source).is_file():
        raise InputError(f"{source} is a pipe, a device or a broken link. A job holds only plain files: remove it.")
    shutil.copyfile(source, target)


def own_code(job: Job) -> list[str]:
    return sorted(path.name for path in job.code.glob("*") if path.name not in ("README.md", "__pycache__"))


def changed_code(job: Job, copy: Path) -> list[str]:
    files = [file.relative_to(job.app) for file in sorted(job.code.rglob("*.py"))]
    same = filecmp.cmpfiles(job.app, copy / "app", files, shallow=False)[0]
    return [file.name for file in files if file not in same]


def copy_job(job: Job, folder: Path, name: str | None = None, portable: bool = False) -> None:
    """Write the job's files and its settings as they stand. `portable` takes a starting checkpoint along too."""
    copy_files(job, folder, name or job.name)
    app = folder / "app"
    table = as_table(job.settings)
    carried = [("deepspeed", "config")] + [("model", "checkpoint")] * portable
    for owner, scope in {"job": table, **table.get("sites", {})}.items():
        for section, key in carried:
            if (value := scope.get(section, {}).get(key)) and Path(value).is_file():
                scope[section][key] = _carry(Path(value), owner, job.app.resolve() / "config", app / "config")
    (app / SETTINGS_FILE).write_text(tomli_w.dumps({"format": 1} | table), "utf-8")


def _carry(file: Path, owner: str, old_config: Path, new_config: Path) -> str:
    if file.is_relative_to(old_config):
        return str(file.relative_to(old_config))
    shutil.copyfile(file, new_config / f"{owner}-{file.name}")
    return f"{owner}-{file.name}"
