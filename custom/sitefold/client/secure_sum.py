"""The phases that follow training in a secure sum, and each site's half of them. `secure_sum` has the server's."""

from typing import TYPE_CHECKING

from pydantic import Field

from sitefold.errors import ProtocolError
from sitefold.privacy.announcement import Announcement, Hex
from sitefold.protocol.messages import Instruction, Reply
from sitefold.tensors import Weights

if TYPE_CHECKING:
    from sitefold.client.site import Site
    from sitefold.privacy.secure_sum import HeldUpdate, Party


class PhaseReply(Reply):
    by_site: dict[str, Hex] = Field(default={})  # sealed shares for each, or a revealed share of each
    signature: Hex | None = None
    announcement: Announcement | None = None


class _Phase(Instruction):
    flare_task, reply = "secure_sum", PhaseReply

    def answer(self, site: "Site", tensors: Weights) -> None:
        if not site.settings.federation.secure_aggregation:
            raise ProtocolError("The server asks for a step of a secure sum, and the job has none.")
        if site.ranks.first:
            from sitefold.privacy.secure_sum import HeldUpdate

            held = HeldUpdate(site.spec.folder / "state", site.spec.ledger, site.settings.federation)
            reply = PhaseReply(round=self.round)
            with held.step(self) as party:
                masked = self.take(party, held, reply)
            site.reply(reply, masked)

    def take(self, party: "Party", held: "HeldUpdate", reply: PhaseReply) -> Weights | None:
        """Fill the reply in, and return its tensors."""
        raise NotImplementedError


class ShareKeys(_Phase):
    kind: str = "share_keys"
    announced: list[Announcement]

    def take(self, party: "Party", held: "HeldUpdate", reply: PhaseReply) -> None:
        reply.by_site = party.share(self.announced)


class SendMasked(_Phase):
    kind: str = "send_masked"
    sealed: dict[str, Hex]  # by sender

    def take(self, party: "Party", held: "HeldUpdate", reply: PhaseReply) -> Weights:
        return held.masked(party, self.sealed)


class NewKeys(_Phase):
    kind: str = "new_keys"

    def take(self, party: "Party", held: "HeldUpdate", reply: PhaseReply) -> None:
        party.renew()
        reply.announcement = party.own


class ConfirmSurvivors(_Phase):
    kind: str = "confirm_survivors"
    survivors: list[str]

    def take(self, party: "Party", held: "HeldUpdate", reply: PhaseReply) -> None:
        reply.signature = party.confirm(self.survivors, held.federation)


class RevealShares(_Phase):
    kind: str = "reveal_shares"
    signatures: dict[str, Hex]

    def take(self, party: "Party", held: "HeldUpdate", reply: PhaseReply) -> None:
        reply.by_site = party.reveal(self.signatures)
        held.note_unmasking(party)


PHASES = (ShareKeys, SendMasked, NewKeys, ConfirmSurvivors, RevealShares)
