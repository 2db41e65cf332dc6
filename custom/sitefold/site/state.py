"""What a site keeps on its own disk, so that nothing is lost when its trainer is relaunched. Only rank 0 uses it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from sitefold.errors import RunError
from sitefold.messages import Instruction
from sitefold.runs.tensor_files import DamagedFile, load_notes, load_tensors, save_tensors
from sitefold.tensors import Weights

log = logging.getLogger(__name__)


class StateError(RunError):
    pass


class SiteState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "state"

    def _round_file(self, task: Instruction, number: int) -> Path:
        return self._folder / f"{'alone' if task.alone else 'round'}-{number:06d}.safetensors"

    def carried(self, task: Instruction) -> Weights:
        """The state after the last update that the server accepted. A refused or lost update leaves no trace."""
        return self._load(self._round_file(task, task.last_joined)) if task.last_joined else {}

    def carry(self, task: Instruction, tensors: Mapping[str, Tensor]) -> None:
        current = self._round_file(task, task.round)
        self._save(current, tensors)
        needed = {current, self._round_file(task, task.last_joined), self._round_file(task, task.keep_from)}
        for path in self._folder.glob(f"{'alone' if task.alone else 'round'}-*.safetensors"):
            if path not in needed:
                path.unlink()

    def frozen(self) -> Weights:
        return self._load(self._folder / "frozen.safetensors")

    def keep_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        self._save(self._folder / "frozen.safetensors", tensors)

    def save_steps(self, tag: str, notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self._save(self._folder / "steps.safetensors", tensors, {"tag": tag, **notes})

    def saved_steps(self, tag: str) -> tuple[Weights, dict[str, Any]] | None:
        """The checkpoint from inside a round, if it began from the same weights with the same set-up."""
        path = self._folder / "steps.safetensors"
        try:
            return load_tensors(path) if path.exists() and load_notes(path).get("tag") == tag else None
        except DamagedFile as error:
            log.warning("%s Starting the round again.", error)
            return None

    def _save(self, path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> None:
        try:
            save_tensors(path, tensors, notes)
        except RunError as error:
            raise StateError(str(error)) from None

    def _load(self, path: Path) -> Weights:
        try:
            return load_tensors(path)[0]
        except DamagedFile as error:
            raise StateError(f"{error} The site cannot go on without it: restore it, or start a new run.") from None
