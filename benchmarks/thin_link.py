"""What compression both ways is worth over 10 Mbit/s and a round trip of 50 ms, with a model of a user's own.

Two sites of a real deployment each have such a link, through a relay on loopback. Bytes are those that the relays
carried, with TLS, signs of life and the job itself. It takes about seven minutes.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from relayed import Command, approve, deployment, metrics, result, write_job

MODEL = """
from torch import nn

def build(num_classes):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, num_classes)
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)
"""
WORK = {"model.name": "own:build", "data.name": "mnist", "data.split": "iid", "data.augment": True}
WORK |= {"train.ranks": 1, "train.threads": 1, "train.batch_size": 64, "train.steps": 100, "train.schedule": "cosine"}
KINDS = {"plain": {}, "topk": {"federation.compression": "topk", "federation.broadcast_compression": "topk"}}
KINDS |= {"bf16": {"federation.transfer": "bf16"}, "sparse": {"federation.compression": "sparse"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["plain", "topk", "sparse"])
    arguments = parser.parse_args()
    rounds = {"federation.rounds": arguments.rounds}
    with tempfile.TemporaryDirectory() as scratch, deployment(Path(scratch), ["east", "west"]) as (admin, links, _):
        for link in links:
            link.rate_up = link.rate_down = 10e6 / 8
            link.delay = 0.025
        for name in arguments.kinds:
            job, out = Path(scratch, name), Path(scratch, f"{name}-run")
            write_job(job, WORK | rounds | KINDS[name], code={"own.py": MODEL})
            approve(job, admin, ["east", "west"])
            before, started = sum(link.carried for link in links), time.monotonic()
            Command("sitefold", "run", job, "--on", admin, "--out", out, cwd=scratch).finish()
            seconds, carried = time.monotonic() - started, sum(link.carried for link in links) - before
            counted = sum(site["bytes_sent"] + site["bytes_received"] for site in result(out)["sites"].values())
            print(
                f"{name}: {seconds:.0f} s, median round {median(line['seconds'] for line in metrics(out)):.2f} s; "
                f"{carried / 1e6:.2f} MB carried, of which {counted / 1e6:.2f} in the rounds' messages; "
                f"accuracy {result(out)['final']['accuracy']:.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
