"""The phases that follow training in a secure sum, and each site's half of them. `secure_sum` has the server's."""

from typing import TYPE_CHECKING

from pydantic import Field

from sitefold.errors import Foul
from sitefold.messages import Instruction, Reply
from sitefold.privacy.announcement import Announcement, Hex
from sitefold.tensors import Weights

if TYPE_CHECKING:
    from sitefold.privacy.held_update import HeldUpdate
    from sitefold.site.site import Site


class PhaseReply(Reply):
    by_site: dict[str, Hex] = Field(default={})  # sealed shares for each, or a revealed share of each
    signature: Hex | None = None
    announcement: Announcement | None = None


class _Phase(Instruction):
    flare_task, reply = "secure_sum", PhaseReply

    def answer(self, site: "Site", tensors: Weights) -> None:
        if not site.settings.federation.secure_aggregation:
            raise Foul("The server asks for a step of a secure sum, and the job has none.")
        if site.ranks.first:
            reply = PhaseReply(round=self.round)
            site.reply(reply, self.take(held_update(site), site, reply))

    def take(self, held: "HeldUpdate", site: "Site", reply: PhaseReply) -> Weights | None:
        """Fill the reply in, and return its tensors."""
        raise NotImplementedError


def held_update(site: "Site") -> "HeldUpdate":
    from sitefold.privacy.held_update import HeldUpdate

    return HeldUpdate(site.spec.folder / "state", site.spec.ledger)


class ShareKeys(_Phase):
    kind: str = "share_keys"
    announced: list[Announcement]

    def take(self, held: "HeldUpdate", site: "Site", reply: PhaseReply) -> None:
        with held.step(self) as party:
            reply.by_site = party.share(self.announced)


class SendMasked(_Phase):
    kind: str = "send_masked"
    sealed: dict[str, Hex]  # by sender

    def take(self, held: "HeldUpdate", site: "Site", reply: PhaseReply) -> Weights:
        with held.step(self) as party:
            return held.masked(party, self.sealed, site.settings.federation)


class NewKeys(_Phase):
    kind: str = "new_keys"

    def take(self, held: "HeldUpdate", site: "Site", reply: PhaseReply) -> None:
        reply.announcement = held.afresh(self)


class ConfirmSurvivors(_Phase):
    kind: str = "confirm_survivors"
    survivors: list[str]

    def take(self, held: "HeldUpdate", site: "Site", reply: PhaseReply) -> None:
        with held.step(self) as party:
            reply.signature = party.confirm(self.survivors)


class RevealShares(_Phase):
    kind: str = "reveal_shares"
    signatures: dict[str, Hex]

    def take(self, held: "HeldUpdate", site: "Site", reply: PhaseReply) -> None:
        with held.step(self) as party:
            shares = party.reveal(self.signatures)
            held.note_unmasking(party)
        reply.by_site = shares


PHASES = (ShareKeys, SendMasked, NewKeys, ConfirmSurvivors, RevealShares)
