"""Writing a job out as a folder that stands on its own."""

import json
import shutil
from pathlib import Path

import tomli_w

from sitefold.settings.job import BUNDLED, SETTINGS_FILE, Job
from sitefold.settings.reading import as_table

REQUEST_FILE = Path("config/run.json")


def copy_job(job: Job, folder: Path, name: str | None = None, portable: bool = False) -> None:
    """Write the job's files and its settings as they stand. `portable` takes a starting checkpoint along too."""
    app = folder / "app"
    litter = shutil.ignore_patterns("__pycache__", REQUEST_FILE.name)
    for source in (BUNDLED / "app", job.app):
        for part in ("config", "custom"):
            if (source / part).is_dir():
                shutil.copytree(
                    source / part, app / part, ignore=litter, copy_function=shutil.copyfile, dirs_exist_ok=True
                )
    for inner in (app, *app.rglob("*/")):
        inner.chmod(inner.stat().st_mode | 0o700)  # copytree copies the modes of a read-only install
    table = as_table(job.settings)
    carried = [("deepspeed", "config")] + [("model", "checkpoint")] * portable
    for owner, scope in {"job": table, **table.get("sites", {})}.items():
        for section, key in carried:
            if (value := scope.get(section, {}).get(key)) and Path(value).is_file():
                scope[section][key] = _carry(Path(value), owner, job.app.resolve() / "config", app / "config")
    (app / SETTINGS_FILE).write_text(tomli_w.dumps({"format": 1} | table), "utf-8")
    meta_file = job.app.parent / "meta.json"
    meta = json.loads(meta_file.read_text("utf-8-sig")) if meta_file.is_file() and job.app.name == "app" else {}
    meta = {"min_clients": 1} | meta | {"name": name or job.name, "deploy_map": {"app": ["@ALL"]}}
    (folder / "meta.json").write_text(json.dumps(meta, indent=2) + "\n", "utf-8")


def _carry(file: Path, owner: str, old_config: Path, new_config: Path) -> str:
    if file.is_relative_to(old_config):
        return str(file.relative_to(old_config))
    shutil.copyfile(file, new_config / f"{owner}-{file.name}")
    return f"{owner}-{file.name}"
