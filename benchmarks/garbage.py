"""One site in five sends finite garbage. The real server logic and trainers, joined in one process."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from commands import result
from in_memory import federate

WORK = {"federation.sites": 5, "federation.rounds": 15, "train.steps": 157}  # one epoch a round
RUNS: dict[str, dict[str, Any]] = {
    "clean": {},
    "fedavg": {},
    "median": {"federation.strategy": "median"},
    "capped": {"federation.max_update_norm": 3.0},
}


def send_garbage(site: str, task: Any, reply: Any) -> None:
    if site == "site-5":
        generator = torch.Generator().manual_seed(task.round)
        for tensor in reply.tensors.values():
            tensor.normal_(generator=generator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    for name in parser.parse_args().names or RUNS:
        with tempfile.TemporaryDirectory() as out:
            settings = WORK | RUNS[name] | {"federation.min_sites": 1}
            run = federate(Path(out), settings, "cifar10_ddp", tamper=None if name == "clean" else send_garbage)
            print(f"{name}: {result(run)['final']['accuracy']:.2%}", flush=True)


if __name__ == "__main__":
    main()
