"""Write `stored/` with the release's own code: python tests/support/release_1/regenerate.py"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args, get_origin

RELEASE = "0044250"
ROOT = Path(__file__).resolve().parents[3]
MADE_UP = "/somewhere/project"  # in place of the real folder, so each stored run has moved since


def main():
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch).resolve()
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=release, check=True)
        path = os.pathsep.join(map(str, [release / "custom", release / "tests", ROOT / "tests"]))
        env = os.environ | {"PYTHONPATH": path, "SITEFOLD_CACHE": str(release / "cache")}
        subprocess.run([sys.executable, "-P", __file__, release], env=env, check=True)


def record(release):
    """In a process that imports the release."""
    import sitefold
    from in_memory import federate
    from release_1 import RUNS, STORED, write_project

    assert Path(sitefold.__file__).is_relative_to(release)
    shutil.rmtree(STORED, ignore_errors=True)
    for name in ("app", "jobs"):
        shutil.copytree(release / name, STORED / name, symlinks=True)
    (STORED / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    os.chdir(project := write_project(release / "project"))
    for name, settings in RUNS.items():
        federate(project / f"runs/{name}-finished", settings, "job")
        with suppress(KeyboardInterrupt):
            federate(project / f"runs/{name}", settings, "job", tamper=stop_in_round_3)
    predict = [sys.executable, "-m", "sitefold", "predict", "runs/holdout-finished", "images/red/0.png"]
    (STORED / "predicted.txt").write_bytes(subprocess.run(predict, check=True, capture_output=True).stdout)
    unused = ["report.html", "tensorboard", ".*", "__pycache__"]
    for run in (project / "runs").iterdir():
        finished = ["checkpoints", "sites", "logs"] if run.name.endswith("-finished") else []
        shutil.copytree(run, STORED / "runs" / run.name, ignore=shutil.ignore_patterns(*unused, *finished))
    for file in (STORED / "runs").rglob("*.*"):
        hide_folder(file, str(project))
        assert str(release).encode() not in file.read_bytes(), file


def stop_in_round_3(site, task, reply):
    if (site, task.round) == ("site-2", 3):
        raise KeyboardInterrupt


def hide_folder(file, folder):
    from safetensors import safe_open
    from safetensors.torch import load, save_file

    if file.suffix != ".safetensors":
        file.write_text(file.read_text().replace(folder, MADE_UP))
        return
    with safe_open(file, "pt") as opened:
        notes = {key: text.replace(folder, MADE_UP) for key, text in opened.metadata().items()}
    save_file(load(file.read_bytes()), file, notes)


def surface():
    import sitefold
    from release_1 import python_surface
    from sitefold.cli.arguments import build_parser
    from sitefold.config import schema

    commands = build_parser()._subparsers._group_actions[0].choices
    settings = dict(choices(schema.Settings))
    settings["model.name"], settings["model.loss"] = schema.BUILT_IN_MODELS, schema.BUILT_IN_LOSSES
    settings["data.name"] = [*schema.BUILT_IN_DATA, "folder"]
    settings["federation.strategy"] = schema.BUILT_IN_STRATEGIES
    return {
        "python": python_surface(sitefold),
        "commands": {name: list(parser._option_string_actions) for name, parser in commands.items()},
        "settings": settings,
        "share": list(schema.Share.model_fields),
    }


def choices(section, prefix=""):
    """Each key, with the values that it offers by name."""
    for name, field in section.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            yield from choices(field.annotation, f"{name}.")
        else:
            kinds = (field.annotation, *get_args(field.annotation))
            yield prefix + name, [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]


if __name__ == "__main__":
    record(Path(sys.argv[1])) if sys.argv[1:] else main()
