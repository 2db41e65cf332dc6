"""`sitefold stats`: sites describe their data, and then count it into bins that fit them all. There is no model."""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from sitefold.config.job import in_order
from sitefold.config.resuming import fingerprint
from sitefold.data.names import counted
from sitefold.data.statistics.figures import Edges, Figures, Statistics, Totals, side_by_side
from sitefold.files import timestamp, write_json
from sitefold.metrics.score import Amount
from sitefold.protocol.messages import MOST_FEATURES, Instruction, Reply
from sitefold.report.page import write_statistics_page
from sitefold.runs.checkpoints import Progress, SiteRecord
from sitefold.server.federation import Exchange, Federation
from sitefold.server.run import Run
from sitefold.tensors import Weights
from sitefold.version import __version__

if TYPE_CHECKING:
    from sitefold.client.site import Site
    from sitefold.data.statistics.site import SiteStatistics


class StatisticsReply(Reply):
    totals: Totals
    columns: Annotated[list[Figures], Field(max_length=2 * MOST_FEATURES)]


class Describe(Instruction):
    kind: str = "statistics"
    flare_task, reply, starts_up = "statistics", StatisticsReply, True

    def answer(self, site: "Site", tensors: Weights) -> None:
        own = _statistics_of(site, self.site_index, self.site_count)
        site.reply(StatisticsReply(round=self.round, totals=own.totals, columns=own.columns))


class HistogramsReply(Reply):
    histograms: dict[str, list[Amount]]


class CountIntoBins(Instruction):
    kind: str = "histograms"
    flare_task, reply = "statistics", HistogramsReply
    edges: dict[str, Edges]  # by `Figures.key`

    def answer(self, site: "Site", tensors: Weights) -> None:
        own = _statistics_of(site, self.site_index, self.site_count)
        site.reply(HistogramsReply(round=self.round, histograms=own.histograms(self.edges)))


@lru_cache(maxsize=1)  # the data is read once for both phases
def _statistics_of(site: "Site", index: int, count: int) -> "SiteStatistics":
    from sitefold.data.statistics.site import SiteStatistics

    return SiteStatistics(site.settings, site.spec.share, index, count, site.spec.fewest_patients, site.spec.own_group)


def gather(federation: Federation, connected: Sequence[str]) -> Iterator[Exchange]:
    run = federation.run
    run.open(connected)
    first = federation.ask(federation.sites, Describe)
    run.journal.emit("phase", text="the sites read their data")
    yield first
    first.require_quorum("`sitefold stats`")
    totals = {site: answer.reply.totals for site, answer in first.in_order()}
    columns = side_by_side({site: answer.reply.columns for site, answer in first.in_order()}, totals)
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
        for site, answer in second.in_order():
            for key, edges in wanted[site].items():
                if len(counts := answer.reply.histograms.get(key, ())) == len(edges) + 1:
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
