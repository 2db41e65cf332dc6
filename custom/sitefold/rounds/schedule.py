"""A run from end to end. Each kind of round is one file, with the server's half and the sites' half."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sitefold.messages import Instruction
from sitefold.rounds import alone, base_files, hand_over, hello, score, secure_phases, statistics, train
from sitefold.server.exchange import Exchange
from sitefold.server.run import Run
from sitefold.server.statistics_run import StatisticsRun

if TYPE_CHECKING:
    from sitefold.server.federation import Federation

PHASES: dict[str, type[Instruction]] = {
    phase.model_fields["kind"].default: phase
    for phase in (
        hello.Hello,
        hello.FirstWeights,
        base_files.FilePieces,
        train.Train,
        *secure_phases.PHASES,
        score.Evaluate,
        hand_over.HandOver,
        alone.TrainAlone,
        statistics.Describe,
        statistics.CountIntoBins,
    )
}


def all_exchanges(federation: "Federation", connected: Sequence[str]) -> Iterator[Exchange]:
    """Each must be carried out before the next is asked for. Nothing here knows how they travel."""
    return PURPOSES[federation.run.request.purpose].schedule(federation, connected)


def _training(federation: "Federation", connected: Sequence[str]) -> Iterator[Exchange]:
    strategy = yield from hello.begin(federation, connected)
    yield from train.rounds(federation, strategy)
    yield from score.final(federation)
    if federation.model.layout.own:
        yield from hand_over.own_models(federation)
    if federation.settings.federation.compare_alone:
        yield from alone.compare(federation)


class _Purpose(NamedTuple):
    run: type[Run]  # keeps its folder
    schedule: Callable[["Federation", Sequence[str]], Iterator[Exchange]]


PURPOSES = {"training": _Purpose(Run, _training), "statistics": _Purpose(StatisticsRun, statistics.gather)}
