"""The time to a given loss with `train.seconds`, against equal steps, for two sites of which one is four times slower.

The slow site waits after each step for three times as long as the step took. The run with equal steps sets the loss.
A schedule falls to its end with the run, so each shorter time is a run of its own, with as many rounds. Each site needs
a core of its own.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from relayed import Command, metrics, result

from sitefold.config.job import open_job
from sitefold.config.reading import parse_assignment
from sitefold.runs.job_copy import copy_job

SLOWED_MODEL = """
import pkgutil, time
import sitefold

own = pkgutil.resolve_name({model!r})

def slowed(run):
    def steps(*arguments):
        began = time.monotonic()
        for step in run(*arguments):
            time.sleep({slower} * (time.monotonic() - began))
            yield step
            began = time.monotonic()

    return steps

if sitefold.site_name() == "site-2":
    from sitefold.training.steps import Stepper

    Stepper.run = slowed(Stepper.run)
"""


def in_rounds(run: Path) -> float:
    return sum(line["seconds"] for line in metrics(run))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", help="one with a model of its own, whose file brings the slow site's brake")
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], type=parse_assignment)
    parser.add_argument("--slower", type=float, default=4)
    parser.add_argument("--parts", type=float, nargs="+", default=[0.5, 0.6], help="of the time, to try")
    arguments = parser.parse_args()
    settings = dict(arguments.set) | {"federation.sites": 2, "train.ranks": 1, "train.threads": 1}
    if not (model := open_job(arguments.job, settings).settings.model).is_users_own:
        parser.error("The job needs a model of its own.")
    brake = SLOWED_MODEL.format(model=model.name, slower=arguments.slower - 1)
    with tempfile.TemporaryDirectory() as scratch:

        def run(name: str, changes: dict[str, Any]) -> tuple[Path, float]:
            job, out = Path(scratch, name), Path(scratch, f"{name}-run")
            copy_job(open_job(arguments.job, settings | changes | {"model.name": "slowed:own"}), job, name)
            (job / "app/custom/slowed.py").write_text(brake)
            with Command("sitefold", "run", job, "--out", out, cwd=scratch) as command:
                assert command.process.wait() == 0, command.output
            found = result(out)
            loss, steps = found["final"]["loss"], [site["steps"] for site in found["sites"].values()]
            print(f"{name}: loss {loss:.4f} in {found['seconds']:.1f} s, after {steps[0]} and {steps[1]} steps.")
            return out, loss

        equal, wanted = run("equal-steps", {})
        whole = median(line["seconds"] for line in metrics(equal))
        fast, slow = (
            median(one["sites"][site]["seconds"]["train"] for one in metrics(equal)) for site in result(equal)["sites"]
        )
        print(f"A round takes {whole:.2f} s. One site trains for {fast:.2f} s, and the other for {slow:.2f}.")
        for part in arguments.parts:
            if (seconds := part * whole - (whole - slow)) <= 0:
                parser.error("Scoring and the exchange alone take that part of a round. Raise train.steps.")
            timed, loss = run(f"seconds-{part:g}", {"train.seconds": round(seconds, 3)})
            print(
                f"  The loss is {'reached' if loss <= wanted else 'not reached'} ({loss / wanted - 1:+.2%}) in "
                f"{in_rounds(timed) / in_rounds(equal):.2f} of the rounds' time, and "
                f"{result(timed)['seconds'] / result(equal)['seconds']:.2f} of the run's.",
                flush=True,
            )


if __name__ == "__main__":
    main()
