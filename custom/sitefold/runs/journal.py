"""The running record of a run: events, step logs, `metrics.jsonl` and the curves drawn from them."""

import importlib.util
import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sitefold.errors import InputError, RunError
from sitefold.files import append_line, replacing, timestamp, write_error
from sitefold.metrics.score import NOT_METRICS
from sitefold.protocol.messages import StepLog
from sitefold.runs.events import Event
from sitefold.runs.folder import FORMAT, GLOBAL, RunFolder, beside_global, read_lines


def check_wandb(project: str | None) -> None:
    if project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb.project is set, but wandb is not installed. Run: pip install wandb")


class Curves:
    """For each site and for the global model, in TensorBoard and, on request, in Weights & Biases."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}
        self._wandb: Any = None
        self._wandb_axes: set[str] = set()
        # The caller replays what still holds, so that a resumed curve has no repeated point.
        for old in folder.tensorboard.glob("*/events.out.tfevents.*.sitefold"):
            old.unlink()

    def add_wandb(self, project: str, run_id: str, settings: Mapping[str, Any]) -> None:
        check_wandb(project)
        import wandb

        self._wandb = wandb.init(
            project=project,
            id=run_id,
            name=self._folder.path.name,
            dir=str(self._folder.path),
            config=dict(settings),
            resume="allow",
            settings=wandb.Settings(console="off", silent=True, save_code=False),
        )

    def add_step(self, log: Mapping[str, Any]) -> None:
        values = {name: log[name] for name in ("loss", "lr", "epoch", "samples_per_second")}
        self._add(beside_global(log["site"]), "train", values, "step", log["step"])

    def add_round(self, record: Mapping[str, Any]) -> None:
        self._add(GLOBAL, "global_model", record["global"], "round", record["round"])
        for site, row in record["sites"].items():
            self._add(beside_global(site), "global_model", row.get("global"), "round", record["round"])
            self._add(beside_global(site), "local_model", row.get("local"), "round", record["round"])
        for writer in self._writers.values():
            writer.flush()

    def _add(self, owner: str, group: str, values: Mapping[str, Any] | None, axis: str, position: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        points = {f"{group}/{k}": v for k, v in (values or {}).items() if v is not None and k not in NOT_METRICS}
        try:
            if owner not in self._writers:
                self._writers[owner] = SummaryWriter(self._folder.tensorboard / owner, filename_suffix=".sitefold")
            for tag, value in points.items():
                self._writers[owner].add_scalar(tag, value, position)
        except OSError as error:
            raise write_error(self._folder.tensorboard, error) from error
        if self._wandb and points:
            prefix = f"{owner}/{group}/"
            if prefix not in self._wandb_axes:
                self._wandb_axes.add(prefix)
                self._wandb.define_metric(f"{prefix}*", step_metric=prefix + axis)
            self._wandb.log({f"{owner}/{tag}": value for tag, value in points.items()} | {prefix + axis: position})

    def close(self, failed: bool) -> None:
        for writer in self._writers.values():
            with suppress(OSError):  # a full disk is already being reported
                writer.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))


class Journal:
    """Safe to call from the threads on which sites' messages arrive."""

    def __init__(self, folder: RunFolder, listener: Callable[[Event], None] | None = None) -> None:
        self._folder = folder
        self._listener = listener
        self._lock = threading.RLock()
        self._curves: Curves | None = None
        self._last_step: dict[str, int] = {}
        # Given up at the end, so that even a full disk has room for result.json to say what happened.
        self._reserve = folder.logs / ".reserve"
        with replacing(self._reserve) as scratch:
            scratch.write_bytes(bytes(128 * 1024))
        if folder.events.exists():
            os.truncate(folder.events, folder.end_of_events())  # a torn line would swallow the next

    def emit(self, kind: str, **fields: Any) -> None:
        event = {"format": FORMAT, "kind": kind, "time": timestamp(), **fields}
        with self._lock:
            with suppress(RunError):  # progress is not worth a run; the next checkpoint reports a full disk
                append_line(self._folder.events, event)
            if self._listener:
                self._listener(event)

    def rewind(self, rounds_done: int) -> None:
        """Drop what a killed run wrote after its checkpoint. The checkpoint holds its own round's line."""
        with self._lock:
            self._curves = Curves(self._folder)
            # The step logs of the unfinished round stay: a site may go on from the middle of it.
            for log in _keep(self._folder.steps, lambda log: log["round"] <= rounds_done + 1):
                self._last_step[log["site"]] = log["step"]
                self._curves.add_step(log)
            for record in _keep(self._folder.metrics, lambda record: record["round"] < rounds_done):
                self._curves.add_round(record)

    def add_wandb(self, project: str, run_id: str, settings: Mapping[str, Any]) -> None:
        assert self._curves
        self._curves.add_wandb(project, run_id, settings)

    def add_step(self, site: str, log: StepLog) -> None:
        record = {"format": FORMAT, "time": timestamp(), "site": site, **log.model_dump()}
        with self._lock, suppress(RunError):
            self.emit("step", **record)
            # A curve only goes forwards: a restarted site repeats steps, and NVFlare may deliver two logs swapped.
            if self._curves and log.step > self._last_step.get(site, 0):
                self._last_step[site] = log.step
                append_line(self._folder.steps, record)
                self._curves.add_step(record)

    def add_round(self, record: dict[str, Any]) -> None:
        with self._lock:
            append_line(self._folder.metrics, {"format": FORMAT, "time": timestamp(), **record}, durable=True)
            if self._curves:
                self._curves.add_round(record)

    def close(self, failed: bool) -> None:
        with self._lock:
            self._reserve.unlink(missing_ok=True)
            if self._curves:
                self._curves.close(failed)
            self._curves = None


def _keep(path: Path, wanted: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
    kept = [record for record in read_lines(path)[0] if wanted(record)]
    with replacing(path) as scratch:
        scratch.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in kept), "utf-8")
    return kept
