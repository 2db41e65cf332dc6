"""ResNet-9 on CIFAR-10: samples a second beside a plain PyTorch loop, and the time for two sites to reach 90%.

    make bench-gpu
    make bench-gpu ARGS=--compile
    make bench-gpu DEVICE=cpu      # a rehearsal on a few images, whose figures mean nothing

A missed target is a result. The exit status is 1 only if something could not be measured.
"""

import argparse
import json
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from sitefold.config.job import LOCAL_SITE, open_job
from sitefold.data.kinds import Cifar10
from sitefold.processes import ProcessTree
from sitefold.runs.folder import RunFolder, read_lines
from sitefold.runs.journal import new_events

JOB = "cifar10_resnet9"
TARGET_RATIO = 0.9
SPEED_EPOCHS = {"cuda": 8, "cpu": 3}  # the first chooses kernels, and is not counted
REHEARSAL = {"data.limit": 32, "train.batch_size": 16, "train.precision": "fp32", "federation.rounds": 2}

Figures = dict[str, Any]


class NotMeasured(Exception):
    pass


class OutOfTime(NotMeasured):
    pass


@dataclass(frozen=True)
class Trial:
    """One command, which ends with its tree."""

    tree: ProcessTree
    overrides: dict[str, Any]
    seconds: float

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.tree.scratch / "run")

    def sitefold(self, command: str) -> list[str | Path]:
        sets = [word for key, value in self.overrides.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        return ["-m", "sitefold", command, JOB, "--out", self.run.path, *sets]

    def watch(self, arguments: list[str | Path]) -> Iterator[float]:
        """Runs Python, and gives the seconds since its start: often, and once more after its end."""
        log, started = self.tree.scratch / "log.txt", time.monotonic()
        child = self.tree.start([sys.executable, *arguments], log)
        while child.poll() is None and time.monotonic() - started < self.seconds:
            yield time.monotonic() - started
            time.sleep(0.05)
        status = child.poll()
        yield time.monotonic() - started
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
        if status is None:
            raise OutOfTime(f"it was stopped after {self.seconds:.0f} s. Give it more with TIME_LIMIT.\n{ending}")
        if status:
            raise NotMeasured(f"it ended with status {status}.\n{ending}")

    def finish(self, arguments: list[str | Path]) -> None:
        for _ in self.watch(arguments):
            pass


def rate(samples: int, epoch_seconds: list[float]) -> float:
    return samples / median(epoch_seconds[1:])


def plain_loop(trial: Trial) -> Figures:
    out = trial.tree.scratch / "figures.json"
    trial.finish([Path(__file__).with_name("gpu_plain_loop.py"), JOB, json.dumps(trial.overrides), out])
    figures = json.loads(out.read_text())
    return {"samples_per_second": rate(figures["samples"], figures["epoch_seconds"])} | figures


def one_site(trial: Trial) -> Figures:
    trial.finish(trial.sitefold("train"))
    samples = trial.run.read_result()["sites"][LOCAL_SITE]["train_samples"]
    rounds = read_lines(trial.run.metrics)[0]
    seconds = [line["sites"][LOCAL_SITE]["seconds"]["train"] for line in rounds]
    return {
        "samples_per_second": rate(samples, seconds),
        "samples_per_second_with_scoring": rate(samples, [line["seconds"] for line in rounds]),
        "samples": samples,
        "epoch_seconds": seconds,
        "losses": [line["sites"][LOCAL_SITE]["train_loss"] for line in rounds],
    }


def two_sites(trial: Trial, goal: float) -> Figures:
    """A score's time runs from the command's start until the run reports it, a round after that model was made."""
    scores: list[Figures] = []
    events, finished = new_events(trial.run, 0), False
    try:
        for seconds in trial.watch(trial.sitefold("run")):
            scores += [
                {"round": event["round"], "accuracy": event["score"]["accuracy"], "seconds": seconds}
                for event in next(events)
                if event["kind"] == "score" and event["score"]
            ]
        finished = True
    except OutOfTime:
        if not scores:
            raise
    reached = next((score for score in scores if score["accuracy"] >= goal), None)
    return {"goal": goal, "reached": reached, "finished": finished, "scores": scores}


def describe(name: str, figures: Figures) -> str:
    if "error" in figures:
        return f"not measured: {figures['error']}"
    if name != "two_sites":
        whole = figures.get("samples_per_second_with_scoring")
        return f"{figures['samples_per_second']:,.0f} samples/s" + (f"; {whole:,.0f} with scoring" if whole else "")
    reached, last = figures["reached"], figures["scores"][-1]
    when = f"in {reached['seconds']:.1f} s, by round {reached['round']}" if reached else "not reached"
    end = "it ended" if figures["finished"] else "the time ran out"
    return f"{figures['goal']:.0%} {when}; {end} at {last['accuracy']:.2%}, after round {last['round']}"


def check_machine(device: str) -> Figures:
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(
            f"This benchmark needs a CUDA device, and the torch of {sys.executable} can use none. Check nvidia-smi, "
            "CUDA_VISIBLE_DEVICES and torch's build. `make bench-gpu DEVICE=cpu` rehearses it on the CPU."
        )
    data = open_job(JOB).settings.data
    if not (folder := Cifar10().find(data)):
        raise SystemExit(
            f"CIFAR-10 is not in {Cifar10().root(data)}, and this benchmark downloads nothing. Point SITEFOLD_DATA at "
            "a folder that holds cifar-10-batches-py/ or cifar10/{train,test}/CLASS/."
        )
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count() * (device == "cuda"))]
    return {"gpus": gpus, "python": platform.python_version(), "torch": torch.__version__, "data": str(folder)}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--seconds", type=float, default=450, help="for everything; a loop may take a quarter (default: 450)")
    add("--compile", action="store_true", help="torch.compile, in Sitefold and in the plain loop")
    add("--goal", type=float, default=0.9, help="the accuracy to reach (default: 0.9)")
    add("--out", type=Path, help="the results (default: runs/bench-gpu-TIME.json)")
    options = parser.parse_args()
    if not 0 < options.goal <= 1 or not options.seconds > 0:
        parser.error("--goal is a fraction, as 0.9, and --seconds is above 0")
    options.out = options.out or Path(time.strftime("runs/bench-gpu-%Y%m%d-%H%M%S.json"))
    return options


def save(results: Figures, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(results, indent=2) + "\n")
    except OSError as error:
        raise SystemExit(f"Cannot write {file}: {error.strerror}. Give --out.") from None


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    work = {"train.device": options.device, "train.ranks": 1, "train.compile": options.compile}
    work |= REHEARSAL if options.device == "cpu" else {}
    epochs = work | {"federation.rounds": SPEED_EPOCHS[options.device]}
    stages = {
        "plain_loop": (plain_loop, epochs, 0.25),
        "one_site": (one_site, epochs, 0.25),
        "two_sites": (lambda trial: two_sites(trial, options.goal), work, 1.0),
    }
    results = check_machine(options.device) | {"rehearsal": options.device == "cpu", "job": JOB, "overrides": work}
    save(results, options.out)
    print(f"On {', '.join(results['gpus']) or 'the CPU, as a rehearsal'}. Results go to {options.out}.", flush=True)
    for name, (measure, overrides, share) in stages.items():
        seconds = max(0, min(share * options.seconds, deadline - time.monotonic()))
        with ProcessTree() as tree:
            try:
                results[name] = measure(Trial(tree, overrides, seconds))
            except NotMeasured as error:  # the other stages are still worth their time
                results[name] = {"error": str(error)}
        print(f"{name.replace('_', ' ')}: {describe(name, results[name])}", flush=True)
        if name == "one_site":
            with suppress(KeyError):  # one of the two was not measured
                results["ratio"] = results[name]["samples_per_second"] / results["plain_loop"]["samples_per_second"]
                print(f"ratio: {results['ratio']:.2f} of the plain loop; the target is {TARGET_RATIO}", flush=True)
        save(results, options.out)
    return int(any("error" in results[name] for name in stages))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
