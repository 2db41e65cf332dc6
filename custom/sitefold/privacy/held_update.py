"""A site's side of a secure sum, on its disk: NVFlare's simulator may start the ranks anew for every step of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from sitefold.algorithms.weighting import WEIGHTINGS
from sitefold.errors import Foul
from sitefold.files import PRIVATE, make_private_folder, replacing
from sitefold.messages import Instruction
from sitefold.privacy.announcement import Announcement
from sitefold.privacy.masks import FixedPoint
from sitefold.privacy.records import adding_to
from sitefold.privacy.secure_sum import Party
from sitefold.settings.schema import FederationSettings
from sitefold.tensors import Weights, under_prefix, with_prefix

UNMASKED_FILE = "unmasked.json"


def fixed_point(
    federation: FederationSettings, parameters: Sequence[str], announced: Sequence[Announcement]
) -> FixedPoint:
    weights = {one.site: WEIGHTINGS[federation.weighting](one.samples) for one in announced}
    return FixedPoint(federation, frozenset(parameters), weights)


class HeldUpdate:
    """For rank 0. The names of its files start with a dot, so that no copy of a run takes them along."""

    def __init__(self, folder: Path, ledger: Path) -> None:
        self._party_file, self._update_file = folder / ".secure-sum.json", folder / ".secure-sum.safetensors"
        self._unmasked = ledger.with_name(UNMASKED_FILE)

    def hold(self, party: Party, delta: Weights, parameters: Sequence[str]) -> None:
        make_private_folder(self._party_file.parent)
        self._forget()
        trainable = {key: delta.pop(key) for key in parameters}
        # Neither flushed nor checked, for speed: after a loss of power the round is gone in any case.
        save_file(with_prefix("parameter/", trainable) | with_prefix("buffer/", delta), self._update_file)
        self._keep(party)

    @contextmanager
    def step(self, instruction: Instruction) -> Iterator[Party]:
        """What the step learned is stored before its reply leaves. After a refusal the attempt is over."""
        party = Party.model_validate_json(self._party_file.read_bytes()) if self._party_file.exists() else None
        if not party or (party.lineage, party.round) != (instruction.lineage, instruction.round):
            raise Foul("The server asks for a step of a secure sum that this site has no update in.")
        try:
            yield party
        except Foul:
            self._forget()
            raise
        self._forget() if party.stage == "revealed" else self._keep(party)

    def afresh(self, instruction: Instruction) -> Announcement:
        with self.step(instruction) as party:
            vars(party).update(vars(party.afresh()))
        return party.own

    def masked(self, party: Party, sealed: Mapping[str, str], federation: FederationSettings) -> dict[str, Tensor]:
        masks, stored = party.masks(sealed), load_file(self._update_file)
        trainable = under_prefix("parameter/", stored)
        numbers = fixed_point(federation, list(trainable), party.announced)
        return numbers.masked(party.site, trainable | under_prefix("buffer/", stored), masks)

    def note_unmasking(self, party: Party) -> None:
        """Two sums of one round, over sets that differ by a site, would give that site's update."""
        which = {"lineage": party.lineage, "round": party.round}
        with adding_to(self._unmasked) as (entries, new):
            earlier = [entry["survivors"] for entry in entries if which.items() <= entry.items()]
            if earlier and earlier[0] != party.survivors:
                raise Foul(
                    f"Round {party.round} was unmasked for {', '.join(earlier[0])}, and is never repeated with others."
                )
            new += [] if earlier else [which | {"survivors": party.survivors}]

    def _keep(self, party: Party) -> None:
        with replacing(self._party_file) as scratch:
            scratch.touch(PRIVATE)
            scratch.write_text(party.model_dump_json(), "utf-8")

    def _forget(self) -> None:
        for file in (self._party_file, self._update_file):
            file.unlink(missing_ok=True)
