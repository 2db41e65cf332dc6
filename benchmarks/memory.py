"""The server's peak memory above idle, with a large model, in a real POC."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sitefold.config.job import open_job
from sitefold.runs.job_copy import copy_job

WIDTH = 2048
MODEL = """
from torch import nn

def build(num_classes):
    hidden = [nn.Linear({width}, {width}, bias=False) for _ in range({layers})]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, {width}), *hidden, nn.Linear({width}, num_classes))
"""
SETTINGS = {
    "model.name": "wide:build",
    "data.limit": 8,
    "train.ranks": 1,
    "train.device": "cpu",
    "train.steps": 1,
    "train.lr": 1e-4,
    "train.momentum": 0.0,
    "federation.rounds": 3,
    "federation.site_timeout": 300,
}


def peak_bytes(process: psutil.Process) -> int:
    """The kernel's own high-water mark, which no sampling can miss."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def server_peak(layers: int, sites: int) -> int:
    """The peaks of the server's own process and of its process for the job, added."""
    with tempfile.TemporaryDirectory() as scratch:
        job, out = Path(scratch) / "job", Path(scratch) / "run"
        copy_job(open_job("digits_ddp", SETTINGS), job)
        (job / "app/custom/wide.py").write_text(MODEL.format(width=WIDTH, layers=layers))
        command = [sys.executable, "-m", "sitefold", "run", str(job), "--on=poc", f"--sites={sites}", f"--out={out}"]
        run, peaks = psutil.Popen(command, stdout=subprocess.DEVNULL), {}
        while run.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for child in run.children(recursive=True):
                    if any(".app.server." in word for word in child.cmdline()):
                        peaks[child.pid] = peak_bytes(child)
            time.sleep(0.1)
        if run.returncode or json.loads((out / "result.json").read_text())["status"] != "completed":
            raise SystemExit("The run failed.")
    return sum(peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--sites", type=int, nargs="+", default=[2, 4])
    arguments = parser.parse_args()
    layers = round(arguments.megabytes * 1e6 / (4 * WIDTH**2))
    size, idle = 4 * layers * WIDTH**2, server_peak(layers=0, sites=1)
    print(f"model {size / 1e6:.0f} MB; idle (the same run with almost no model) {idle / 1e6:.0f} MB", flush=True)
    for sites in arguments.sites:
        above = server_peak(layers, sites) - idle
        print(f"{sites} sites: {above / 1e6:.0f} MB above idle, {above / size:.2f} times the model", flush=True)


if __name__ == "__main__":
    main()
