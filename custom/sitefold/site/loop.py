"""A site's loop, on every rank: receive an instruction, and let its kind of round answer."""

from collections.abc import Iterator

from sitefold.errors import InputError
from sitefold.rounds.schedule import PHASES
from sitefold.rounds.train import LocalRound
from sitefold.settings.requirements import check_peers
from sitefold.site.site import Site
from sitefold.stalls import note_step

_IDLE_TICK = 5.0


def training_rounds(site: Site) -> Iterator[LocalRound]:
    """Yield each round to train, with the weights loaded. The caller trains, and calls its `send`."""
    link, ranks = site.link, site.ranks
    while True:
        # The wait for the server has no bound, and a collective has: so the ranks meet every few seconds.
        while not ranks.broadcast(link is not None and link.ready(_IDLE_TICK)):
            note_step()
        note_step()
        fields, tensors = link.receive() if link else (None, {})
        if not (fields := ranks.broadcast(fields)):
            return
        site.start_clock()
        instruction = PHASES[fields["kind"]].model_validate(fields)
        check_peers(site.spec.require, site.spec.site, instruction.sites)
        site.check_terms(instruction)
        if local := instruction.answer(site, tensors):
            yield local
            if not local.sent:
                raise InputError("A round ended with no update. Call session.send(samples=...) once in each round.")
