"""A run from end to end. Each kind of round is one file, with the server's half and the sites' half."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sitefold.messages import Instruction
from sitefold.rounds import alone, hello, score, train
from sitefold.server.exchange import Exchange

if TYPE_CHECKING:
    from sitefold.server.federation import Federation

PHASES: dict[str, type[Instruction]] = {
    phase.model_fields["kind"].default: phase
    for phase in (hello.Hello, hello.FirstWeights, train.Train, score.Evaluate, alone.TrainAlone)
}


def all_exchanges(federation: "Federation", connected: Sequence[str]) -> Iterator[Exchange]:
    """Each must be carried out before the next is asked for. Nothing here knows how they travel."""
    strategy = yield from hello.begin(federation, connected)
    yield from train.rounds(federation, strategy)
    yield from score.final(federation)
    if federation.settings.federation.compare_alone:
        yield from alone.compare(federation)
