"""What a site keeps on its own disk, so that nothing is lost when its ranks are relaunched. Only rank 0 stores."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from sitefold.errors import RunError, StateError
from sitefold.ranks import Ranks
from sitefold.rounds.train import Train
from sitefold.runs.tensor_files import DamagedFile, load_notes, load_tensors, save_tensors
from sitefold.tensors import Weights, under_prefix

log = logging.getLogger(__name__)


class SiteState:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder, self._first = folder / "state", ranks.first

    def shelf(self, series: str, instruction: Train) -> "Shelf":
        return Shelf(self._folder, self._first, series, instruction)

    def base(self) -> Weights:
        return _load(self._folder / "frozen.safetensors") if self._first else {}

    def keep_base(self, tensors: Mapping[str, Tensor]) -> None:
        if self._first:
            _save(self._folder / "frozen.safetensors", tensors)


@dataclass
class Shelf:
    """One round's view of what passes from round to round. Each `series` of rounds has its own."""

    folder: Path
    first: bool
    series: str
    instruction: Train

    def _file(self, number: int) -> Path:
        return self.folder / f"{self.series}-{number:06d}.safetensors"

    @cached_property
    def _stored(self) -> Weights:
        return _load(self._file(self.instruction.last_joined)) if self.first and self.instruction.last_joined else {}

    def kept(self, prefix: str) -> Weights:
        """From the last update that the server accepted. A refused or lost update leaves no trace."""
        return {key: self._stored.pop(prefix + key) for key in under_prefix(prefix, self._stored)}

    def keep(self, tensors: Mapping[str, Tensor]) -> None:
        if not tensors:
            return
        _save(self._file(self.instruction.round), tensors)
        needed = map(self._file, (self.instruction.round, self.instruction.last_joined, self.instruction.keep_from))
        for path in set(self.folder.glob(f"{self.series}-*.safetensors")).difference(needed):
            path.unlink()

    def save_steps(self, tag: str, notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        if self.first:
            _save(self.folder / "steps.safetensors", tensors, {"tag": tag, **notes})

    def saved_steps(self, tag: str) -> tuple[Weights, dict[str, Any]] | None:
        """The checkpoint from inside a round, if it began from the same weights with the same set-up."""
        path = self.folder / "steps.safetensors"
        try:
            return load_tensors(path) if self.first and path.exists() and load_notes(path).get("tag") == tag else None
        except DamagedFile as error:
            log.warning("%s Starting the round again.", error)
            return None


def _save(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> None:
    try:
        save_tensors(path, tensors, notes)
    except RunError as error:
        raise StateError(str(error)) from None


def _load(path: Path) -> Weights:
    try:
        return load_tensors(path)[0]
    except DamagedFile as error:
        raise StateError(f"{error} The site cannot go on without it: restore it, or start a new run.") from None
