"""All that the server knows of the tensors in `model.local`: their names, and which round's go with which model."""

from typing import TYPE_CHECKING

from sitefold.data.names import counted, some_of
from sitefold.runs.tensor_files import DamagedFile, load_notes
from sitefold.tensors import Layout

if TYPE_CHECKING:
    from sitefold.server.run import Run


def best_round(run: "Run") -> int | None:
    """From the file, which after a kill may be ahead of the checkpoint."""
    try:
        return int(load_notes(run.folder.best)["round"])
    except DamagedFile:
        return None


def begin(run: "Run", layout: Layout) -> None:
    if not layout.own:
        return
    for record in run.progress.sites.values():
        record.model = "own"
    run.tell(
        f"Each site keeps {counted(len(layout.own), 'tensor')} to itself: {some_of(layout.own)}. "
        "Every score is that of a site's own model, on its own test data."
    )
    if (best_round(run) or 0) > run.progress.round:  # its checkpoint is lost, and the sites will train that round anew
        run.folder.best.unlink()


def note_best(run: "Run") -> None:
    """Call when a round's model has been scored, before the next round counts."""
    progress = run.progress
    if run.job.settings.model.local and best_round(run) == progress.round:
        progress.joined_at_best = {site: record.last_joined for site, record in progress.sites.items()}
