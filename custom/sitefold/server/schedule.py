"""A run from end to end. Each kind of round is one file, with the server's half and the sites' half."""

from collections.abc import Iterator, Sequence

from sitefold.client import secure_sum as secure_phases
from sitefold.protocol.messages import Instruction
from sitefold.server import personal_models as own_models
from sitefold.server import rounds as train
from sitefold.server import scoring as score
from sitefold.server import startup as hello
from sitefold.server import statistics
from sitefold.server.federation import Exchange, Federation
from sitefold.server.run import Run

_START = (hello.Hello, hello.FilePiece, hello.FirstWeights)
_TRAINING = (train.Train, *secure_phases.PHASES, score.Evaluate, own_models.HandOver, own_models.TrainAlone)
PHASES: dict[str, type[Instruction]] = {
    phase.model_fields["kind"].default: phase
    for phase in (*_START, *_TRAINING, statistics.Describe, statistics.CountIntoBins)
}
RUNS = {"training": Run, "statistics": statistics.StatisticsRun}  # by the request's purpose


def all_exchanges(federation: Federation, connected: Sequence[str]) -> Iterator[Exchange]:
    """Each must be carried out before the next is asked for. Nothing here knows how they travel."""
    if federation.run.request.purpose == "statistics":
        yield from statistics.gather(federation, connected)
        return
    strategy = yield from hello.begin(federation, connected)
    yield from train.rounds(federation, strategy)
    yield from score.final(federation)
    if federation.model.layout.own:
        yield from own_models.save(federation)
    if federation.settings.federation.compare_alone:
        yield from own_models.compare(federation)
