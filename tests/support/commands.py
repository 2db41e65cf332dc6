"""Running Sitefold's and NVFlare's commands as a user does, and checking that they leave no process behind."""

import json
import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from sitefold.cli.arguments import build_parser
from sitefold.errors import SitefoldError
from sitefold.runs.folder import read_lines

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


class Command:
    """A command in the background, with the virtual environment not activated. Its descendants carry a mark."""

    def __init__(self, program, *arguments, cwd, env=None):
        self._mark = f"TEST_COMMAND_{uuid.uuid4().hex}"
        self._log = Path(cwd) / f".{self._mark}.log"
        path = os.pathsep.join(part for part in os.environ["PATH"].split(os.pathsep) if Path(part) != BIN)
        environment = {**os.environ, "PATH": path, **{k: str(v) for k, v in (env or {}).items()}, self._mark: "1"}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [BIN / program, *map(str, arguments)],
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def processes(self, containing=""):
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if self._mark in (process.info["environ"] or ()) and containing in " ".join(process.info["cmdline"] or ())
        ]

    def until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None or condition(), f"it ended early:\n{self.output}"
            assert time.monotonic() < deadline, f"it took too long:\n{self.output[-5000:]}"
            time.sleep(0.02)
        return found

    def finish(self, status=0):
        """`status=None` takes any failure."""
        try:
            found = self.process.wait(500)
            assert found == status or (status is None and found != 0), f"exit {found}:\n{self.output}"
            deadline = time.monotonic() + 30
            while (left := self.processes()) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert not left, [process.info["cmdline"] for process in left]
        finally:
            self.kill_all()
        return self.output

    def kill_all(self):
        while left := self.processes():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]


def sitefold(*arguments, cwd, status=0, env=None, settings=None):
    return Command("sitefold", *arguments, *flags(settings or {}), cwd=cwd, env=env).finish(status)


def in_process(*words):
    """A command that starts no run, without the seconds that a new process takes."""
    arguments = build_parser().parse_args(list(map(str, words)))
    module, _, function = arguments.handler.partition(":")
    getattr(import_module(f"sitefold.cli.{module}"), function)(arguments)


def refusal(*words):
    """The message of a command that would exit with 2, from this process."""
    with pytest.raises(SitefoldError) as caught:
        in_process(*words)
    assert caught.value.exit_status == 2
    return str(caught.value)


def status(folder):
    return json.loads(sitefold("status", folder, "--json", cwd=folder.parent))


def result(folder):
    return json.loads((folder / "result.json").read_text())


def metrics(folder):
    return read_lines(folder / "metrics.jsonl")[0]


def events(folder, kind):
    return [event for event in read_lines(folder / "logs/events.jsonl")[0] if event["kind"] == kind]


def rounds_done(folder):
    return result(folder)["rounds_completed"] if (folder / "result.json").exists() else 0


def weights(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def assert_same_bits(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


TORCHRUN = ["torchrun", "--nproc-per-node", 2, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
