"""After the last round: each site's own models.

With `model.local`, tensors stay at each site, so only a site can put its last and its best model together. The server
knows only their names, and which round's go with which global model. With `federation.compare_alone`, each site trains
alone on the same budget, and every model is scored at every site.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from sitefold.algorithms.fedavg import FedAvg
from sitefold.config.schema import FederationSettings
from sitefold.data.names import counted, some_of
from sitefold.errors import NotShared
from sitefold.protocol.messages import Instruction, OwnTensors, Reply
from sitefold.runs.checkpoints import load_tensors
from sitefold.runs.folder import GLOBAL, beside_global
from sitefold.runs.site_model import save_site_model
from sitefold.server.aggregation import UpdateBuffer
from sitefold.server.federation import Exchange, Federation
from sitefold.server.model import GlobalModel
from sitefold.server.rounds import LocalRound, Train
from sitefold.server.run import Run
from sitefold.server.scoring import Evaluate
from sitefold.tensors import Weights, to_weight

if TYPE_CHECKING:
    from sitefold.client.site import Site


class HandOver(Instruction):
    kind: str = "hand_over"
    flare_task = "hand_over"
    files: list[Literal["model.safetensors", "best.safetensors"]]
    model_round: int

    def answer(self, site: "Site", tensors: Weights) -> None:
        model, spec = site.load(self, tensors), site.spec
        if site.ranks.first:
            whole = GlobalModel.of(model.layout, model.whole(self.own)).state_dict(with_own=True)
            files = [spec.folder / name for name in self.files]
            save_site_model(files, whole, self.model_round, spec.site, spec.settings, spec.app, self)
        site.reply(Reply(round=self.round))


def announce(run: Run, own: list[str]) -> None:
    """At the start of a run with `model.local`."""
    for record in run.progress.sites.values():
        record.model = "own"
    run.tell(
        f"Each site keeps {counted(len(own), 'tensor')} to itself: {some_of(own)}. "
        "Every score is that of a site's own model, on its own test data."
    )
    if (best := run.best()) and best["round"] > run.progress.round:  # its checkpoint is lost: that round is done anew
        run.folder.best.unlink()


def save(federation: Federation) -> Iterator[Exchange]:
    run, model, folder = federation.run, federation.model, federation.run.folder
    last, best = run.progress.round, (run.best() or {}).get("round")
    run.journal.emit("phase", text="each site saves its own model")
    joined = {site: record.last_joined for site, record in run.progress.sites.items()}
    yield from _hand_over(federation, model, last, joined, [folder.model.name] + [folder.best.name] * (best == last))
    if best is not None and best != last:
        stored = load_tensors(folder.best)[0]
        model = replace(model, weights={key: to_weight(stored[key]) for key in model.weights})
        yield from _hand_over(federation, model, best, run.progress.joined_at_best, [folder.best.name])


def _hand_over(
    federation: Federation, model: GlobalModel, number: int, joined: dict[str, int], files: list[str]
) -> Iterator[Exchange]:
    run, fields = federation.run, {"round": federation.run.progress.round, "model_round": number, "files": files}
    instructions = {
        site: federation.instruct(site, HandOver, model, own=OwnTensors(round=joined[site]), **fields)
        for site in federation.sites
    }
    exchange = federation.exchange(instructions, model)
    yield exchange
    exchange.require_quorum("Saving the sites' own models")
    for site in exchange.answers:
        run.progress.sites[site].saved += files
    for site, cause in exchange.faults.items():
        run.warn(f"{site} has not saved its own {' and '.join(files)}: {cause}. --resume asks it again.")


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
        inbox = UpdateBuffer(exchange, models, FederationSettings())
        yield exchange
        for site, reply in exchange.replies.items():
            records[site].privacy = reply.privacy
        for site in exchange.answers:
            models[site] = inbox.combine(FedAvg([]), [site])
        for site in exchange.faults:
            del models[site]
        exchange.release()
