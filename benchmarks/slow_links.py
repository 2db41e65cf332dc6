"""Transfers of over five minutes each, on a real deployment whose links pass through slow relays on loopback.

At the same time: one site's update goes up, the model comes down to another site, and an admin submits a job with a
checkpoint. No limit is raised in any file. It takes about eight minutes, and little of the processor.
"""

import argparse
import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from relayed import Command, approve, deployment, metrics, result, write_job
from safetensors.torch import save_file

SITES = ["slow-down", "slow-up"]
WIDTH = 2500
MODEL = f"""
from torch import nn

def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, {WIDTH}), nn.Linear({WIDTH}, {WIDTH}), nn.Linear({WIDTH}, 10))
"""
SETTINGS = {"train.ranks": 1, "model.name": "wide:build", "train.steps": 1, "train.lr": 1e-4, "federation.rounds": 1}


def write_jobs(folder: Path) -> int:
    """Returns the model's bytes."""
    code: dict = {}
    exec(MODEL, code)
    weights = {key: torch.randn_like(tensor) / 100 for key, tensor in code["build"](10).state_dict().items()}
    save_file(weights, folder / "first.safetensors")
    write_job(folder / "plain", SETTINGS, code={"wide.py": MODEL})
    write_job(
        folder / "pretrained",
        SETTINGS | {"model.checkpoint": str(folder / "first.safetensors")},
        code={"wide.py": MODEL},
    )
    return (folder / "first.safetensors").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=350, help="how long the model takes over a link")
    parser.add_argument("--keep", type=Path, help="a new folder for the kits, runs and logs")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        size = write_jobs(folder)
        rate = size / arguments.seconds
        admin, (down, up), admins = stack.enter_context(deployment(folder, SITES))
        for job in ("plain", "pretrained"):
            approve(folder / job, admin, SITES)
        admins.put_before(shutil.copytree(admin, folder / "far-admin"))

        down.rate_down = up.rate_up = rate
        admins.rate_up = rate * 0.85  # the job is zipped, and must arrive when the sites' links are fast again
        print(f"A model of {size / 1e6:.1f} MB, over links of {rate / 1e3:.0f} kB/s")
        near = stack.enter_context(Command("sitefold", "run", "plain", "--on", admin, "--out", "near", cwd=folder))
        far = stack.enter_context(
            Command("sitefold", "run", "pretrained", "--on", "far-admin", "--out", "far", cwd=folder)
        )
        near.until(lambda: "1 round" in near.output, 300)
        began, took = time.monotonic(), {}
        marks = {
            "The model down to a site": lambda: "slow-down  trained" in near.output,
            "A site's update up": lambda: "slow-up  trained" in near.output,
            "The admin's submission": lambda: "Submitted as" in far.output,
        }
        while len(took) < len(marks):
            for command in (near, far):
                assert not command.process.poll() and time.monotonic() - began < 3 * arguments.seconds, command.output
            took |= {name: time.monotonic() - began for name, done in marks.items() if name not in took and done()}
            if "The model down to a site" in took:
                down.rate_down = None
            if "A site's update up" in took:
                up.rate_up = None
            time.sleep(1)
        for command, run in ((near, "near"), (far, "far")):
            command.finish()
            assert result(folder / run)["status"] == "completed" and not metrics(folder / run)[0]["missed"]
        for name, seconds in took.items():
            print(f"{name}: {seconds:.0f} s")
        print("Both runs completed, and no site missed the round.")


if __name__ == "__main__":
    main()
