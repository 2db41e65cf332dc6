"""Each site's own models, after the last round.

With `model.local`, tensors stay at each site, so only a site can put its last and its best model together. The server
knows only their names, and which round's go with which global model. With `federation.compare_alone`, each site trains
alone on the same budget, and every model is scored at every site.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sitefold.algorithms.fedavg import FedAvg
from sitefold.config.schema import FederationSettings
from sitefold.data.names import counted, some_of
from sitefold.protocol.messages import HandOver, Instruction, PersonalVersion, ScoreReply, TrainAlone
from sitefold.runs.checkpoints import load_tensors
from sitefold.runs.folder import GLOBAL, beside_global
from sitefold.server.aggregation import UpdateBuffer
from sitefold.server.federation import Exchange, Federation, GlobalModel
from sitefold.server.run import Run
from sitefold.server.scoring import ask_for_scores
from sitefold.tensors import to_weight


def announce_personal_models(run: Run, keys: list[str]) -> None:
    """At the start of a run with `model.local`, record and tell that the sites' models differ."""
    for record in run.progress.sites.values():
        record.model = "own"
    run.tell(
        f"Each site keeps {counted(len(keys), 'tensor')} to itself: {some_of(keys)}. "
        "Every score is that of a site's own model, on its own test data."
    )
    if (best := run.best()) and best["round"] > run.progress.round:  # its checkpoint is lost: that round is done anew
        run.folder.best.unlink()


def save_personal_models(federation: Federation) -> Iterator[Exchange]:
    """Have each site save its own last and best model."""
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
    infos = {site: federation.model_info(site, model, PersonalVersion(round=joined[site])) for site in federation.sites}
    instructions = {site: federation.instruct(site, HandOver, model=info, **fields) for site, info in infos.items()}
    exchange = federation.exchange(instructions, model)
    yield exchange
    exchange.require_quorum("Saving the sites' own models")
    for site in exchange.answers:
        run.progress.sites[site].saved += files
    for site, cause in exchange.faults.items():
        run.warn(f"{site} has not saved its own {' and '.join(files)}: {cause}. --resume asks it again.")


def compare_alone(federation: Federation) -> Iterator[Exchange]:
    """Have each site train alone from the first weights, and score those models beside the global one."""
    run, sites = federation.run, list(federation.run.outcome["scores"])
    table: dict[str, Any] = {GLOBAL: run.outcome["scores"]}
    models = dict.fromkeys(sites, GlobalModel.of(federation.model.layout, load_tensors(run.checkpoints.start)[0]))
    yield from _train_alone(federation, models)
    for owner, model in models.items():
        at = [owner] if model.layout.personal else sites  # no other site has the owner's tensors of model.local
        run.journal.emit("phase", text=f"scoring the model of {owner}{' at every site' * (at == sites)}")
        personal = PersonalVersion(series="alone", round=run.progress.sites[owner].rounds_joined)
        exchange = ask_for_scores(federation, at, model, personal, is_global=False)
        exchange.needed = 1
        yield exchange
        table[beside_global(owner)] = {site: one.scores.received.figures() for site, one in exchange.in_order().items()}
    run.outcome["comparison"] = table


def _train_alone(federation: Federation, models: dict[str, GlobalModel]) -> Iterator[Exchange]:
    """Each site gets as many rounds as it joined. One that fails a round is dropped: its budget would be short."""
    records = federation.run.progress.sites
    for number in range(1, federation.run.progress.round + 1):
        if not (sites := [site for site in models if number <= records[site].rounds_joined]):
            return
        federation.run.journal.emit("phase", text=f"training each site alone, round {number}")
        personal = PersonalVersion(series="alone", round=number - 1)
        fields = {"round": number, "last_joined": number - 1, "keep_from": number}
        instructions: dict[str, Instruction[ScoreReply]] = {
            site: federation.instruct(
                site, TrainAlone, model=federation.model_info(site, models[site], personal), **fields
            )
            for site in sites
        }
        exchange = federation.exchange(instructions)
        exchange.tensors = {site: federation.outgoing(models[site], [site])[site] for site in sites}
        exchange.needed = 0
        updates = UpdateBuffer(exchange, models, FederationSettings())
        yield exchange
        for site, reply in exchange.replies.items():
            records[site].privacy = reply.facts.privacy
        for site in exchange.answers:
            models[site] = updates.combine(FedAvg([], federation.settings), [site])
        for site in exchange.faults:
            del models[site]
        exchange.release()
