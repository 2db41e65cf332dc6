"""What every kind of round has at the server: the run, the model, and a way to address the sites."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sitefold.messages import Instruction, OwnTensors
from sitefold.server.broadcast import broadcast_for
from sitefold.server.exchange import Exchange
from sitefold.server.model import GlobalModel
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
        self.broadcast = broadcast_for(self.settings.federation)

    @property
    def settings(self) -> Settings:
        return self.run.settings

    @property
    def sites(self) -> list[str]:
        return list(self.run.progress.sites)

    def instruct(self, site: str, phase: type[Phase], model: GlobalModel | None = None, **fields: Any) -> Phase:
        """`model` is the one that goes with it."""
        place = {"run": self.run.id, "site_index": self.sites.index(site), "site_count": len(self.sites)}
        progress, timeout = self.run.progress, self.settings.federation.round_timeout
        defaults: dict[str, Any] = {
            "labels": progress.labels,
            "first_format": progress.first_format,
            "timeout": timeout,
        }
        defaults |= {"base_hash": progress.base_hash, "sites": self.sites, "lineage": progress.lineage or self.run.id}
        if model and model.layout.own:
            own = OwnTensors(round=progress.sites[site].last_joined, best=progress.joined_at_best.get(site, 0))
            fields = {"own": own} | fields
        return phase.model_validate(place | defaults | {"unfrozen": model.layout.unfrozen if model else {}} | fields)

    def outgoing(self, model: GlobalModel, sites: Sequence[str]) -> dict[str, Weights]:
        """The model as it travels. The base goes only to the sites that lack it."""
        step = self.broadcast.step if model is self.model else {}
        whole = {} if step and self.have_base >= set(sites) else self.broadcast.whole(model)
        return {
            site: dict(step or whole) if site in self.have_base else whole | model.base | model.own for site in sites
        }

    def exchange(
        self,
        instructions: Mapping[str, Instruction],
        tensors: Mapping[str, Weights] | None = None,
        voters: Sequence[str] = (),
    ) -> Exchange:
        counted, federation = set(voters or instructions), self.settings.federation
        secure = threshold(federation, len(self.sites)) if federation.secure_aggregation else None
        needed = min(secure or federation.min_sites or federation.sites_per_round or len(counted), len(counted))
        sent = {site: (tensors or {}).get(site, {}) for site in instructions}
        return Exchange(self.run.journal, instructions, sent, counted, needed)
