"""Running a job's script once, with no server: to check it, or to score a saved model."""

import json
import re
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sitefold.errors import InputError, RunError
from sitefold.launch.saved_models import SavedModel
from sitefold.messages import BAD_INPUT
from sitefold.metrics.score import Score
from sitefold.runs.following import POLL_SECONDS
from sitefold.runs.tensor_files import load_notes
from sitefold.settings.job import LOCAL_SITE, Job
from sitefold.settings.reading import as_table
from sitefold.settings.schema import Settings
from sitefold.site.devices import Placement, place_here
from sitefold.site.group import LOG_NAME, RankGroup
from sitefold.site.spec import FINDINGS_FILE, SiteSpec

_LAST_LINES = 20


@dataclass(frozen=True)
class Findings:
    score: Score
    notes: list[str]
    trainable: int
    frozen: int


def run_script(job: Job, site: str, settings: Settings, placement: Placement, **fields: Any) -> Findings:
    """On this machine alone, whatever nodes the site has. `fields` are those of its `SiteSpec`."""
    table = as_table(settings)
    table["train"] |= {"nodes": 1}
    with tempfile.TemporaryDirectory(prefix="sitefold-") as scratch:
        spec = SiteSpec(site=site, table=table, app=job.app, folder=Path(scratch), **fields)
        file, log = spec.folder / FINDINGS_FILE, spec.folder / LOG_NAME
        with RankGroup(spec, placement, log) as ranks:
            while not (ranks.finished or ranks.failure()):
                time.sleep(POLL_SECONDS)
            failure = ranks.failure()
        if not file.with_suffix(".done").exists():
            cause = failure.detail.rstrip() if failure else _NO_ROUND
            before = re.split(r"Rank \d+ failed:", log.read_text("utf-8", "replace").partition(cause)[0])[0]
            printed = before.strip().splitlines()[-_LAST_LINES:]
            lines = [
                f"{site}: {cause}",
                *["The script's last lines:"] * bool(printed),
                *(f"  {line}" for line in printed),
            ]
            raise (InputError if not failure or failure.kind in BAD_INPUT else RunError)("\n".join(lines))
        found = json.loads(file.read_text("utf-8"))
    return Findings(**found | {"score": Score.model_validate_json(found["score"])})


_NO_ROUND = "The script ended before its first step. It must loop over session.rounds(), or call sitefold.federate()."


class TrainedScript:
    """What `evaluate` needs of a `TrainedModel`, for a model that only its script can build."""

    def __init__(self, saved: SavedModel, other_data: bool) -> None:
        self._saved, self.file, self.owner = saved, saved.file, saved.owner
        self._places: Mapping[str, int] = {LOCAL_SITE: 0} if other_data else saved.places
        self._count = 1 if other_data else saved.site_count
        self.round, self.notes = load_notes(saved.file)["round"], list[str]()

    def scores(self) -> dict[str, Score]:
        job, first_format, scores = self._saved.job, self._saved.first_format, {}
        for site, index in self._places.items():
            settings = job.site_settings(site)
            place = {"site_index": index, "site_count": self._count, "model_file": self.file.resolve()}
            placement = place_here([settings.train], host_sites=self._count)  # as in the run, for the same bits
            scores[site] = run_script(
                job, site, settings, placement, role="scoring", first_format=first_format, **place
            ).score
        return scores
