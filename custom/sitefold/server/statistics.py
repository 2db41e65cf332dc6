"""`sitefold stats`: sites describe their data, and then count it into bins that fit them all. There is no model."""

import time
from collections.abc import Iterator, Sequence

from sitefold.config.job import in_order
from sitefold.config.resuming import fingerprint
from sitefold.data.names import counted
from sitefold.data.statistics import Statistics, side_by_side
from sitefold.files import timestamp, write_json
from sitefold.protocol.messages import CountIntoBins, Describe
from sitefold.report.page import write_statistics_page
from sitefold.runs.checkpoints import Progress, SiteRecord
from sitefold.server.federation import Exchange, Federation
from sitefold.server.run import Run
from sitefold.version import __version__


def gather_statistics(federation: Federation, connected: Sequence[str]) -> Iterator[Exchange]:
    """Ask the sites for their statistics and histograms, and write statistics.json."""
    run = federation.run
    run.open(connected)
    first = federation.ask(federation.sites, Describe)
    run.journal.emit("phase", text="the sites read their data")
    yield first
    first.require_quorum("`sitefold stats`")
    totals = {site: reply.totals for site, reply in first.in_order().items()}
    columns = side_by_side({site: reply.columns for site, reply in first.in_order().items()}, totals)
    wanted: dict[str, dict[str, list[float]]] = {}
    for key, column in columns.items():
        for site, figures in column.sites.items():
            if column.edges and figures.mean is not None and figures.histogram is None:
                wanted.setdefault(site, {})[key] = column.edges
    if wanted:
        second = federation.exchange({s: federation.instruct(s, CountIntoBins, edges=e) for s, e in wanted.items()})
        second.needed = max(0, first.needed - (len(totals) - len(wanted)))
        run.journal.emit("phase", text="the sites count their data into bins")
        yield second
        second.require_quorum("`sitefold stats`")
        for site, reply in second.in_order().items():
            for key, edges in wanted[site].items():
                if len(counts := reply.histograms.get(key, [])) == len(edges) + 1:
                    columns[key].sites[site].histogram = counts
    whole = Statistics(
        job=run.job.name, time=timestamp(), sites=totals, missed=first.faults, columns=[*columns.values()]
    )
    write_json(run.folder.statistics, whole.model_dump())


class StatisticsRun(Run):
    """What `sitefold stats` keeps on disk: a run's lock, logs and audit record, and no round or checkpoint."""

    def open(self, connected: Sequence[str]) -> None:
        sites, settings = in_order(self.request.sites or connected), fingerprint(self.job)
        self._progress = Progress(settings=settings, sites={site: SiteRecord() for site in sites})
        self._keep_job()
        self._audit_start(purpose=self.request.purpose)
        self.tell(f"{self.job.name}: asking {counted(len(sites), 'site')} for statistics")
        self.write_result("running")

    def write_result(self, status: str, error: str | None = None) -> None:
        now = {"status": status, "error": error, "seconds": round(time.monotonic() - self._started, 2)}
        write_json(self.folder.result, self.folder.read_result() | now | {"sitefold": __version__})

    def write_page(self) -> None:
        if self.folder.statistics.exists():
            write_statistics_page(self.folder)
