"""Running one contestant of race.py once: untimed preparation, one timed command, and a check of what it left."""

import json
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from peers import flare_job, flower_venv, inputs, notes, training
from peers.plan import Plan

from sitefold.config.job import open_job
from sitefold.config.schema import Settings
from sitefold.processes import ProcessTree

HERE = Path(__file__).resolve().parent
SITEFOLD, NVFLARE, FLOWER, LIMIT = "Sitefold", "stock NVFlare", "Flower", "the limit"
TIMEOUT = 3 * 3600  # stock NVFlare waits for ever on a hung trainer


@dataclass(frozen=True)
class Entry:
    """All that a measurement depends on."""

    contestant: str
    job: str
    overrides: dict[str, Any]
    cores: int
    no_flags: bool = False
    our_loader: bool = False

    @property
    def name(self) -> str:
        return self.contestant + ", our loader" * self.our_loader

    def settings(self) -> Settings:
        return open_job(self.job, self.overrides).site_settings("site-1")


@dataclass(frozen=True)
class Outcome:
    seconds: float
    samples_a_round: int = 0
    accuracies: list[float] = field(default_factory=list)  # of the global model after each round
    round_seconds: list[float] = field(default_factory=list)  # from the second round on


class Failed(Exception):
    pass


def measure(entry: Entry) -> Outcome:
    run = {SITEFOLD: _sitefold, NVFLARE: _nvflare, FLOWER: _flower, LIMIT: _limit}[entry.contestant]
    settings = entry.settings()
    # With no flags the simulator runs one site at a time, which may then use all cores.
    running = settings.train.ranks * (1 if entry.no_flags else settings.federation.sites)
    with ProcessTree() as tree:
        plan = Plan(settings.model_dump(), str(tree.scratch), max(1, entry.cores // running), entry.our_loader)
        samples = inputs.prepare(settings, plan.inputs)
        try:
            return replace(run(entry, plan, tree), samples_a_round=samples * settings.train.epochs)
        except (RuntimeError, OSError) as error:
            log = tree.scratch / "log.txt"
            ending = log.read_text(errors="replace").splitlines()[-60:] if log.exists() else []
            raise Failed("\n".join([*ending, f"{entry.name} failed: {error}"])) from error


def _timed(tree: ProcessTree, command: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> float:
    paths = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(HERE)}
    with chdir(tree.scratch):
        start = time.perf_counter()
        child = tree.start(command, tree.scratch / "log.txt", paths | dict(variables or {}))
    watchdog = threading.Timer(TIMEOUT, child.kill)  # `wait(timeout)` would poll, and blur the time
    watchdog.start()
    try:
        status = child.wait()
    finally:
        watchdog.cancel()
    if status:
        raise RuntimeError(f"{' '.join(map(str, command))} ended with status {status}")
    return time.perf_counter() - start


def _sitefold(entry: Entry, plan: Plan, tree: ProcessTree) -> Outcome:
    out = tree.scratch / "run"
    sets = [word for key, value in entry.overrides.items() for word in ("--set", f"{key}={value}")]
    if entry.no_flags:
        _timed(tree, ["sitefold", "export", entry.job, tree.scratch / "job", *sets])
        seconds = _timed(tree, ["nvflare", "simulator", tree.scratch / "job"], {"SITEFOLD_OUT": str(out)})
    else:
        seconds = _timed(tree, ["sitefold", "run", entry.job, "--out", out, *sets])
    result = json.loads((out / "result.json").read_text())
    joined = [site["rounds_joined"] for site in result["sites"].values()]
    if result["status"] != "completed" or joined != [plan.rounds] * plan.sites:
        raise RuntimeError(f"its status is {result['status']}, and its sites joined {joined} rounds")
    rounds = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    accuracies = [*(line["global"]["accuracy"] for line in rounds[:-1]), result["final"]["accuracy"]]
    return Outcome(seconds, accuracies=accuracies, round_seconds=[line["seconds"] for line in rounds[1:]])


def _nvflare(entry: Entry, plan: Plan, tree: ProcessTree) -> Outcome:
    flags = [] if entry.no_flags else ["-w", tree.scratch / "workspace", "-n", str(plan.sites), "-t", str(plan.sites)]
    command = ["nvflare", "simulator", flare_job.export(plan), *flags]
    seconds = _timed(tree, command, {"OMP_NUM_THREADS": str(plan.threads)})
    return _peer_outcome(plan, seconds, flare_job.final_weights(plan))


def _flower(_: Entry, plan: Plan, tree: ProcessTree) -> Outcome:
    command = [flower_venv.python(), "-m", "peers.flower_server", plan.write()]
    variables = flower_venv.offline_variables(tree.scratch) | {"OMP_NUM_THREADS": str(plan.threads)}
    seconds = _timed(tree, command, variables)
    return _peer_outcome(plan, seconds, torch.load(tree.scratch / "final.pt"))


def _peer_outcome(plan: Plan, seconds: float, weights: dict[str, torch.Tensor]) -> Outcome:
    accuracies = [*notes.accuracies(plan), training.final_accuracy(replace(plan, our_loader=True), weights)]
    return Outcome(seconds, accuracies=accuracies, round_seconds=notes.round_seconds(plan))


def _limit(_: Entry, plan: Plan, tree: ProcessTree) -> Outcome:
    _timed(tree, [sys.executable, HERE / "limit.py", replace(plan, our_loader=True).write()])
    return Outcome(float((tree.scratch / "seconds.txt").read_text()))
