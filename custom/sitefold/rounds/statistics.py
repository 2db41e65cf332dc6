"""`sitefold stats`: sites describe their data, and then count it into bins that fit them all. There is no model."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from sitefold.data.statistics.figures import Edges, Figures, Statistics, Totals
from sitefold.data.statistics.pooling import side_by_side
from sitefold.files import timestamp, write_json
from sitefold.messages import MOST_FEATURES, Instruction, Reply
from sitefold.metrics.score import Amount
from sitefold.server.exchange import Exchange
from sitefold.tensors import Weights

if TYPE_CHECKING:
    from sitefold.data.statistics.site import SiteStatistics
    from sitefold.server.federation import Federation
    from sitefold.site.site import Site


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

    return SiteStatistics(site.settings, site.spec.share, index, count)


def gather(federation: "Federation", connected: Sequence[str]) -> Iterator[Exchange]:
    run = federation.run
    run.open(connected)
    first = federation.exchange({site: federation.instruct(site, Describe) for site in federation.sites})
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
