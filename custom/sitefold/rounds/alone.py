"""Was federating worth it? Each site trains alone on the same budget, and every model is scored at every site."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sitefold.algorithms.fedavg import FedAvg
from sitefold.errors import NotShared
from sitefold.messages import OwnTensors
from sitefold.rounds.score import Evaluate
from sitefold.rounds.train import LocalRound, Train
from sitefold.runs.folder import GLOBAL, beside_global
from sitefold.runs.tensor_files import load_tensors
from sitefold.server.exchange import Exchange
from sitefold.server.federation import Federation
from sitefold.server.inbox import Inbox
from sitefold.server.model import GlobalModel
from sitefold.settings.schema import FederationSettings
from sitefold.tensors import Weights

if TYPE_CHECKING:
    from sitefold.site.site import Site


class TrainAlone(Train):
    kind: str = "alone"
    series = "alone"

    def answer(self, site: "Site", tensors: Weights) -> LocalRound:
        if not site.spec.share.own_model or site.settings.federation.secure_aggregation:
            raise NotShared("The job compares sites' own models. Allow it with share.own_model = true.")
        return LocalRound(site, self, tensors)


def compare(federation: Federation) -> Iterator[Exchange]:
    run, sites = federation.run, list(federation.run.outcome["scores"])
    table: dict[str, Any] = {GLOBAL: run.outcome["scores"]}
    models = dict.fromkeys(sites, GlobalModel.of(federation.model.layout, load_tensors(run.checkpoints.start)[0]))
    yield from _train_alone(federation, models)
    for owner, model in models.items():
        at = [owner] if model.layout.own else sites  # no other site has the owner's tensors of model.local
        run.journal.emit("phase", text=f"scoring the model of {owner}{' at every site' * (at == sites)}")
        own = OwnTensors(series="alone", round=run.progress.sites[owner].rounds_joined)
        exchange = federation.ask(at, Evaluate, model, round=run.progress.round, is_global=False, own=own)
        exchange.needed = 1
        yield exchange
        table[beside_global(owner)] = {site: answer.reply.received.figures() for site, answer in exchange.in_order()}
    run.outcome["comparison"] = table


def _train_alone(federation: Federation, models: dict[str, GlobalModel]) -> Iterator[Exchange]:
    """Each site gets as many rounds as it joined. One that fails a round is dropped: its budget would be short."""
    records = federation.run.progress.sites
    for number in range(1, federation.run.progress.round + 1):
        if not (sites := [site for site in models if number <= records[site].rounds_joined]):
            return
        federation.run.journal.emit("phase", text=f"training each site alone, round {number}")
        own = OwnTensors(series="alone", round=number - 1)
        fields = {"round": number, "last_joined": number - 1, "keep_from": number, "own": own}
        exchange = federation.exchange({s: federation.instruct(s, TrainAlone, models[s], **fields) for s in sites})
        exchange.tensors = {site: federation.outgoing(models[site], [site])[site] for site in sites}
        exchange.needed = 0
        inbox = Inbox(exchange, models, FederationSettings())
        yield exchange
        for site, reply in exchange.replies.items():
            records[site].privacy = reply.privacy
        for site in exchange.answers:
            models[site] = inbox.combine(FedAvg([]), [site])
        for site in exchange.faults:
            del models[site]
        exchange.release()
