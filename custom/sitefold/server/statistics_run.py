"""What `sitefold stats` keeps on disk: a run's lock, logs and audit record, and no round or checkpoint."""

import time
from collections.abc import Sequence

from sitefold.data.names import counted
from sitefold.files import write_json
from sitefold.report.statistics import write_statistics_page
from sitefold.runs import audit
from sitefold.runs.progress import Progress, SiteRecord
from sitefold.server.run import Run
from sitefold.settings.job import in_order
from sitefold.settings.resuming import fingerprint
from sitefold.version import __version__


class StatisticsRun(Run):
    def open(self, connected: Sequence[str]) -> None:
        sites, settings = in_order(self.request.sites or connected), fingerprint(self.job)
        self._progress = Progress(settings=settings, sites={site: SiteRecord() for site in sites})
        self._keep_job()
        who = {"id": self.id, "submitter": self.submitter, "sites": sites, "purpose": self.request.purpose}
        what = audit.describe_job(self.job, settings)
        audit.write(self.folder, "start", **who, **what, settings=settings, versions=audit.versions())
        self.tell(f"{self.job.name}: asking {counted(len(sites), 'site')} for statistics")
        self.write_result("running")

    def write_result(self, status: str, error: str | None = None) -> None:
        now = {"status": status, "error": error, "seconds": round(time.monotonic() - self._started, 2)}
        write_json(self.folder.result, self.folder.read_result() | now | {"sitefold": __version__})

    def write_page(self) -> None:
        if self.folder.statistics.exists():
            write_statistics_page(self.folder)
