"""The server's checkpoints: one whole file a round, the newest few kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sitefold.errors import InputError
from sitefold.runs.folder import RunFolder
from sitefold.runs.progress import Progress
from sitefold.runs.tensor_files import NEWEST_FORMAT, DamagedFile, load_tensors, save_tensors
from sitefold.tensors import Weights, under_prefix, with_prefix


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    weights: Weights
    strategy: Weights
    unsent: Weights = field(default_factory=dict)  # what federation.broadcast_compression has left out


class Checkpoints:
    def __init__(self, folder: RunFolder, kept: int = 2) -> None:
        self._kept, self._run, self._folder = kept, folder, folder.checkpoints
        self.start = folder.start  # frozen weights are stored only here

    def file(self, round_number: int) -> Path:
        return self._folder / f"round-{round_number:06d}.safetensors"

    def oldest_kept(self, newest: int) -> int:
        return max(0, newest + 1 - self._kept)

    def set_aside(self, round_number: int) -> None:
        """So that no resume takes it."""
        self.file(round_number).replace(self._folder / f"ruined-{round_number:06d}.safetensors")

    def save(self, checkpoint: Checkpoint) -> None:
        tensors = with_prefix("weights/", checkpoint.weights) | with_prefix("strategy/", checkpoint.strategy)
        tensors |= with_prefix("unsent/", checkpoint.unsent)
        notes = {"format": NEWEST_FORMAT, "progress": checkpoint.progress.model_dump()}
        save_tensors(self.file(checkpoint.progress.round), tensors, notes)
        for number, path in self._run.kept_rounds().items():
            if number < self.oldest_kept(checkpoint.progress.round):
                path.unlink()

    def load_latest(self, tell: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint, or None where the run never wrote one."""
        for half_written in self._folder.glob(".*"):
            half_written.unlink()
        files = self._run.kept_rounds().values()
        for path in reversed(files):
            try:
                tensors, notes = load_tensors(path)
            except DamagedFile as error:
                tell(f"{error} Trying the checkpoint before it.")
                continue
            progress = Progress.model_validate(notes["progress"])
            return Checkpoint(progress, *(under_prefix(part, tensors) for part in ("weights/", "strategy/", "unsent/")))
        if files:
            raise InputError(f"Every checkpoint in {self._folder} is damaged. Restore one, or start a new run.")
        return None
