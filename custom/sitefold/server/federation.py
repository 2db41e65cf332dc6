"""What every kind of round has at the server: the run, the model, and a way to address the sites."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sitefold.messages import Instruction, OwnTensors
from sitefold.server.exchange import Exchange
from sitefold.server.model import Broadcast, GlobalModel
from sitefold.server.run import Run
from sitefold.settings.privacy import threshold
from sitefold.settings.schema import Settings
from sitefold.tensors import Weights

Phase = TypeVar("Phase", bound=Instruction)


class Federation:
    model: GlobalModel  # from the end of the first exchange on

    def __init__(self, run: Run) -> None:
        self.run = run
        self.have_base: set[str] = set()
        self.broadcast = Broadcast(self.settings.federation)

    @property
    def settings(self) -> Settings:
        return self.run.settings

    @property
    def sites(self) -> list[str]:
        return list(self.run.progress.sites)

    def instruct(self, site: str, phase: type[Phase], model: GlobalModel | None = None, **fields: Any) -> Phase:
        """One site's instruction. `model` is the one that goes with it."""
        progress, sites = self.run.progress, self.sites
        usual = {"run": self.run.id, "lineage": progress.lineage or self.run.id, "first_format": progress.first_format}
        place = {"sites": sites, "site_index": sites.index(site), "site_count": len(sites)}
        fields = {"labels": progress.labels, "base_hash": progress.base_hash} | usual | place | fields
        if model and model.layout.own:
            own = OwnTensors(round=progress.sites[site].last_joined, best=progress.joined_at_best.get(site, 0))
            fields.setdefault("own", own)
        unfrozen = model.layout.unfrozen if model else {}
        return phase(timeout=self.settings.federation.round_timeout, unfrozen=unfrozen, **fields)

    def outgoing(self, model: GlobalModel, sites: Sequence[str]) -> dict[str, Weights]:
        """The model as it travels. The base goes only to the sites that lack it."""
        step = self.broadcast.step if model is self.model else {}
        whole = {} if step and self.have_base >= set(sites) else self.broadcast.whole(model)
        return {
            site: dict(step or whole) if site in self.have_base else whole | model.base | model.own for site in sites
        }

    def exchange(
        self, instructions: Mapping[str, Instruction], model: GlobalModel | None = None, voters: Sequence[str] = ()
    ) -> Exchange:
        """Only `voters` count towards the quorum, if any are named."""
        counted, federation = set(voters or instructions), self.settings.federation
        secure = threshold(federation, len(self.sites)) if federation.secure_aggregation else None
        needed = min(secure or federation.min_sites or federation.sites_per_round or len(counted), len(counted))
        tensors = self.outgoing(model, list(instructions)) if model else {site: {} for site in instructions}
        return Exchange(self.run.journal, instructions, tensors, counted, needed)

    def ask(
        self, sites: Sequence[str], phase: type[Instruction], model: GlobalModel | None = None, **fields: Any
    ) -> Exchange:
        """An exchange in which these sites are all told the same."""
        return self.exchange({site: self.instruct(site, phase, model, **fields) for site in sites}, model)
