"""Was federating worth it? Each site trains alone on the same budget, and every model is scored at every site."""

from collections.abc import Iterator, Sequence
from typing import Any

from sitefold.runs.tensor_files import load_tensors
from sitefold.server.exchange import Exchange
from sitefold.server.federation import Federation
from sitefold.settings.schema import FederationSettings
from sitefold.strategies.factory import create_strategy
from sitefold.strategies.validate import check_tensors
from sitefold.tensors import Update, Weights


def all_exchanges(federation: Federation, connected: Sequence[str]) -> Iterator[Exchange]:
    """The whole run: the federation, then the comparison if it is asked for."""
    yield from federation.exchanges(connected)
    if federation.settings.federation.compare_alone:
        run = federation.run
        table: dict[str, Any] = {"global": {site: score.figures() for site, score in run.final_scores.items()}}
        start = load_tensors(run.checkpoints.start)[0]
        models = {site: {key: start[key] for key in federation.layout.shared} for site in run.final_scores}
        yield from _train_alone(federation, models)
        for owner, weights in models.items():
            run.journal.emit("phase", text=f"scoring the model of {owner} at every site")
            tasks = {site: federation.task(site, "evaluate", round=run.progress.round) for site in run.final_scores}
            exchange = federation.exchange(tasks, dict.fromkeys(tasks, weights))
            exchange.needed = 1
            yield exchange
            table[owner] = {site: answer.reply.received.figures() for site, answer in exchange.in_order()}
        run.findings["comparison"] = table


def _train_alone(federation: Federation, models: dict[str, Weights]) -> Iterator[Exchange]:
    """Each site gets as many rounds as it joined. One that fails a round is dropped: its budget would be short."""
    records = federation.run.progress.sites
    apply = create_strategy(FederationSettings(), federation.layout.parameters, {})
    for number in range(1, federation.run.progress.round + 1):
        tasks = {
            site: federation.task(site, "train", round=number, alone=True, last_joined=number - 1, keep_from=number - 1)
            for site in models
            if number <= records[site].rounds_joined
        }
        if not tasks:
            return
        federation.run.journal.emit("phase", text=f"training each site alone, round {number}")
        exchange = federation.exchange(tasks, {site: models[site] for site in tasks})
        exchange.needed = 0
        exchange.check = lambda site, answer: check_tensors(answer.tensors, models[site])
        yield exchange
        for site, answer in exchange.in_order():
            apply.add(Update(site, answer.reply.samples, answer.tensors))
            models[site] = apply.finish(models[site])
        for site in exchange.faults:
            del models[site]
        exchange.release()
