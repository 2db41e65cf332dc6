"""Whether a run may write to a folder. The command asks before it starts anything, and the server asks again."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sitefold.errors import InputError
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.settings.job import Job
from sitefold.settings.resuming import check_resumable


def admit(folder: RunFolder, job: Job, request: RunRequest, as_server: bool = False) -> str:
    """Mark the folder as running, and return the run's id. A refusal changes nothing. Hold the server's lock."""
    if not request.resume:
        # Its own command has marked the folder. With checkpoints, this is the same job submitted once more.
        if folder.stored_id() != request.id or folder.checkpoints.exists():
            folder.check_unused()
        folder.begin(request.id, job.name, request.sites, request.purpose)
        return request.id
    earlier = folder.read_resumable()
    if "fingerprint" in earlier:
        check_resumable(earlier["fingerprint"], job, folder.path, earlier["rounds_completed"])
    if as_server or (job.data_is_here and "on_server" not in earlier):  # else a deployment's server has its own
        _check_checkpoints(folder, earlier)
    if earlier["sites"]:
        check_no_new_site(request.sites or (), earlier["sites"])
    folder.begin(earlier["id"], job.name, request.sites)
    return str(earlier["id"])


def _check_checkpoints(folder: RunFolder, earlier: Mapping[str, Any]) -> None:
    """Without them a resume would begin at round 0, and replace the best model and the metrics."""
    has_trained = earlier["rounds_completed"] or folder.best.exists()
    if has_trained and not (folder.start.exists() and folder.kept_rounds()):
        raise InputError(
            f"Cannot resume: checkpoints are missing from {folder.checkpoints}. Restore them, or start a new run "
            "with another --out; model.checkpoint lets it begin from this run's best.safetensors."
        )


def check_no_new_site(sites: Iterable[str], earlier: Collection[str]) -> None:
    if strangers := [site for site in sites if site not in earlier]:
        raise InputError(f"Cannot resume with the new site {strangers[0]}: the run has {', '.join(earlier)}.")
