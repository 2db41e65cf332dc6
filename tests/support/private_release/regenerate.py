"""Write `run/`. Unpack release 626efdd, and run this with its `custom` and `tests`, then these, on PYTHONPATH."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from in_memory import federate
from private_release import RUN, SETTINGS
from release_1.regenerate import hide_folder, stop_in_round_3
from release_2 import STORED, write_project
from sitefold.version import PROTOCOL

if __name__ == "__main__":
    assert PROTOCOL == 5
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(project := write_project(Path(scratch).resolve(), STORED / "app"))
        with suppress(KeyboardInterrupt):
            federate(project / "run", SETTINGS, "classes", tamper=stop_in_round_3)
        shutil.rmtree(RUN, ignore_errors=True)
        shutil.copytree("run", RUN, ignore=shutil.ignore_patterns("report.html", "tensorboard", ".*", "*.lock"))
        for file in RUN.rglob("*.*"):
            hide_folder(file, str(project))
