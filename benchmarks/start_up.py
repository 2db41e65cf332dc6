"""What starting a run's processes costs, beside another commit. The two take turns, and medians are printed.

    python benchmarks/start_up.py COMMIT [MEASURE...]

Measures:
    task       one more task under `nvflare simulator JOB` with no flags: cifar10_ddp, 1 rank, one step a round
    own-task   the same for a user's own model and data: regression, with 2 ranks
    demo       the time of `make demo`'s run outside its rounds
    memory     the summed proportional memory (PSS) of 16 simulated sites of 1 rank
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from release import ROOT, check_out, environment_of, weights_digest

from sitefold.runs.folder import read_lines

FEW, MANY, SITES = 1, 4, 2  # rounds, of which each has a task for each site
ONE_STEP = ["train.steps=1", "train.device=cpu"]
Measured = tuple[float, str]  # and the digest of the final weights


def sitefold(checkout: Path, verb: str, job: str, settings: list[str], *more: str | Path) -> psutil.Popen:
    command = [sys.executable, "-m", "sitefold", verb, checkout / "jobs" / job, *more]
    command += [f"--set={setting}" for setting in settings]
    return psutil.Popen(command, env=environment_of(checkout), stdout=subprocess.DEVNULL)


def finish(process: psutil.Popen) -> None:
    if process.wait():
        raise SystemExit(f"This failed: {' '.join(map(str, process.args))}")


def task(job: str, settings: list[str], checkout: Path, scratch: Path) -> Measured:
    seconds = {}
    for rounds in (FEW, MANY):
        exported, out = scratch / f"job-{rounds}", scratch / f"run-{rounds}"
        finish(sitefold(checkout, "export", job, [*ONE_STEP, *settings, f"federation.rounds={rounds}"], exported))
        command = [sys.executable, "-m", "nvflare.cli", "simulator", exported, "-w", scratch / "workspace"]
        env, started = environment_of(checkout) | {"SITEFOLD_OUT": str(out)}, time.perf_counter()
        finish(psutil.Popen(command, env=env, cwd=scratch, stdout=subprocess.DEVNULL))
        seconds[rounds] = time.perf_counter() - started
    return (seconds[MANY] - seconds[FEW]) / (MANY - FEW) / SITES, weights_digest(out)


def demo(checkout: Path, scratch: Path) -> Measured:
    started = time.perf_counter()
    finish(sitefold(checkout, "run", "digits_ddp", [], "--out", out := scratch / "run"))
    whole = time.perf_counter() - started
    return whole - sum(line["seconds"] for line in read_lines(out / "metrics.jsonl")[0]), weights_digest(out)


def memory(checkout: Path, scratch: Path) -> Measured:
    settings = [*ONE_STEP, "train.ranks=1", "federation.sites=16", "federation.rounds=10"]
    run, peak = sitefold(checkout, "run", "digits_ddp", settings, "--out", out := scratch / "run"), 0
    while run.poll() is None:
        with suppress(psutil.Error):
            if len(read_lines(out / "metrics.jsonl")[0]) >= 2:
                peak = max(peak, sum(one.memory_full_info().pss for one in [run, *run.children(recursive=True)]))
        time.sleep(1)
    finish(run)
    return peak / 1e9, weights_digest(out)


MEASURES = {
    "task": (partial(task, "cifar10_ddp", ["train.ranks=1"]), "s"),
    "own-task": (partial(task, "regression", ["train.ranks=2"]), "s"),
    "demo": (demo, "s"),
    "memory": (memory, "GB"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("measures", nargs="*", default=list(MEASURES))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - MEASURES.keys():
        parser.error(f"there is no measure {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = check_out(arguments.commit, Path(scratch)), ROOT
        for name in arguments.measures:
            measure, unit = MEASURES[name]
            found = [measure(one, Path(tempfile.mkdtemp(dir=scratch))) for one in checkouts * arguments.repeats]
            before, now = (median(figure for figure, _ in found[side::2]) for side in (0, 1))
            bits = "the same bits" if len({digest for _, digest in found}) == 1 else "other bits"
            print(f"{name}: {before:.2f} {unit} then, {now:.2f} now, {now / before:.2f} times; {bits}", flush=True)


if __name__ == "__main__":
    main()
