"""A further node's side of one life of a site's ranks. `nodes` says how the nodes agree."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from sitefold.errors import InputError
from sitefold.site.devices import Placement
from sitefold.site.group import NodeRanks
from sitefold.site.nodes import LOOK_EVERY, Failure, Line, Report, Seats, split_address
from sitefold.site.spec import SiteSpec

Plan = Callable[[], tuple[SiteSpec, Placement, Path | None]]  # the last is the log
_HUNG_UP = Failure("crashed", "The first node ended the site's ranks. Its log says why.")


def call_first_node(address: str, keep_trying: Callable[[], bool]) -> Line | None:
    while not (line := Line.dial(address)) and keep_trying():
        time.sleep(2 * LOOK_EVERY)
    return line


def follow(line: Line, address: str, node: int, plan: Plan) -> Failure | None:
    """Run this node's ranks until they end, or the first node hangs up. The first node is told of a failure."""
    with closing(line):
        try:
            failure = _run_ranks(line, address, node, plan)
        except InputError as error:
            failure = Failure("input", str(error))
        line.send(Report(node=node, done=not failure, failure=failure))
        while failure and failure.kind != "input" and line.open:  # a call before that would reach the same life
            line.receive(LOOK_EVERY)
        return failure


def _run_ranks(line: Line, address: str, node: int, plan: Plan) -> Failure | None:
    spec, placement, log = plan()
    line.send(Report(node=node, ranks=placement.ranks, fits_nccl=placement.fits_nccl))
    while not (told := line.receive(LOOK_EVERY)):
        if not line.open:
            return _HUNG_UP
    with closing(NodeRanks(spec, placement, log)) as ranks:
        ranks.start(Seats.model_validate(told[0]), split_address(address)[0])
        while True:
            finished, failure = ranks.finished, ranks.failure()
            if finished or failure:
                return failure
            if not line.open:
                return _HUNG_UP
            line.receive(LOOK_EVERY)
