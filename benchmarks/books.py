"""Loss against bytes for variants of `books_gpt`. Name the ones to run, or none for all.

Neither figure needs a clock or a network. So each variant is the real server logic and trainers joined in one process,
whose messages are measured as NVFlare would encode them. The loss is the final model's, on each test.txt; with
`--set data.validation=0.02`, which is for tuning, it is on that part of train.txt.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from accuracy import sparse

from commands import result
from in_memory import federate, one_thread
from sitefold.config.job import open_job
from sitefold.config.reading import parse_assignment
from sitefold.flare.wire import FIELDS, SHAPES, serialised_size
from sitefold.protocol.packing import fields_of, pack

JOB = "books_gpt"


class Outcome(NamedTuple):
    loss: float
    up: int  # bytes
    down: int
    seconds: float  # of CPU time


def variants(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each, by its name."""
    job = open_job(JOB, settings).settings
    rounds = job.federation.rounds
    changes: dict[str, dict[str, Any]] = {
        "plain": {},
        "half": {"federation.rounds": rounds // 2},
        "sparse": {"federation.compression": "sparse"},
        **{f"sparse-{times}": sparse(times) for times in (0.25, 0.5, 3)},
        "topk": {"federation.compression": "topk", "federation.broadcast_compression": "topk"},
        "bf16": {"federation.transfer": "bf16"},
    }
    length = {"federation.rounds": rounds, "train.steps": job.train.steps}  # `federate` would shorten it
    length["federation.score_every"] = rounds
    return {name: length | settings | change for name, change in changes.items()}


def run(settings: dict[str, Any]) -> Outcome:
    up, down, started = [], [], time.process_time()

    def count(site: str, task: Any, link: Any) -> None:
        if task.kind == "train":  # as result.json counts
            reply = task.reply.model_validate(link.fields)
            up.append(serialised_size(link.tensors, {FIELDS: pack(fields_of(reply)), SHAPES: {}}))
            down.append(serialised_size(link.given, {FIELDS: pack(fields_of(task)), SHAPES: {}}))

    with tempfile.TemporaryDirectory() as scratch, one_thread():
        final = result(federate(Path(scratch, "run"), settings, JOB, tamper=count))["final"]
    return Outcome(final["loss"], sum(up), sum(down), time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(variants({})))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every variant")
    parser.add_argument("--at-once", type=int, default=2, help="how many run at a time, each on one thread")
    arguments = parser.parse_args()
    known = variants(dict(map(parse_assignment, arguments.set)))
    if unknown := set(names := arguments.names or list(known)) - known.keys():
        parser.error(f"no such variant: {', '.join(unknown)}")
    first = None
    with ProcessPoolExecutor(arguments.at_once, max_tasks_per_child=1) as pool:
        for name, one in zip(names, pool.map(run, map(known.get, names)), strict=True):
            first = first or one
            print(
                f"{name}: a loss of {one.loss:.4f} ({one.loss / first.loss - 1:+.2%} on {names[0]}); "
                f"{one.up / 1e6:.2f} MB up and {one.down / 1e6:.2f} down "
                f"({(first.up + first.down) / (one.up + one.down):.1f} times fewer); {one.seconds:.0f} CPU-seconds",
                flush=True,
            )


if __name__ == "__main__":
    main()
