"""Curves for each site and for the global model, in TensorBoard and, on request, in Weights & Biases."""

import importlib.util
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sitefold.errors import InputError
from sitefold.files import write_error
from sitefold.metrics.catalog import NOT_METRICS
from sitefold.runs.folder import GLOBAL, RunFolder, beside_global


def check_wandb(project: str | None) -> None:
    if project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb.project is set, but wandb is not installed. Run: pip install wandb")


class Curves:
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
