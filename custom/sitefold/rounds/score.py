"""Scoring: each site loads a model and scores it on its own test data."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sitefold.data.names import counted
from sitefold.messages import NOTE_TEXT, Instruction, Note, Reply, Setup, Spent
from sitefold.metrics.score import Amount, Score
from sitefold.server import scoring
from sitefold.server.exchange import Exchange
from sitefold.server.runaways import check_the_model_sent, is_finite
from sitefold.tensors import Weights

if TYPE_CHECKING:
    from sitefold.server.federation import Federation
    from sitefold.site.site import Site


class ScoreReply(Reply):
    received: Score = Score()  # of the weights that came with the instruction
    validation: Score = Score()  # of the same weights, with model.best_by or federation.patience
    test_samples: Amount = 0
    skipped_files: Amount = 0
    cut_texts: Amount = 0
    notes: tuple[Note, ...] = ()
    setup: Setup | None = None
    privacy: Spent | None = None
    class_counts: list[Amount] | None = None
    confusion: list[tuple[Amount, Amount, Amount]] | None = None  # true class, predicted class, count


class Evaluate(Instruction):
    kind: str = "evaluate"
    flare_task, reply = "validate", ScoreReply
    details: bool = False  # add counts by class, if the site shares them
    is_global: bool = True  # else no histogram is of use

    def answer(self, site: "Site", tensors: Weights) -> None:
        site.load(self, tensors)
        details = self.details and site.spec.share.class_counts
        found, validation = site.score_received(self, details)
        scores = (
            {"received": found.score, "validation": validation} if self.is_global else {"received": found.score.slim()}
        )
        site.reply(ScoreReply(round=self.round, confusion=found.confusion, **scores, **site.facts(details)))


def take_scores(federation: "Federation", exchange: Exchange) -> dict[str, Score]:
    """The sites scored the weights that they received: those of the round before this exchange."""
    run, scores = federation.run, {}
    federation.have_base, federation.broadcast.step = set(exchange.answers), {}
    for site, answer in exchange.in_order():
        reply, record = answer.reply, run.progress.sites[site]
        scores[site] = reply.received
        record.scored_finite = is_finite(reply)
        for name in (name for name, value in (reply.received.figures() or {}).items() if value is None):
            run.warn(f"At {site}, {name} was not finite. Check that site's test data, and the job's {name}.")
        record.test_samples, record.skipped_files = reply.test_samples, reply.skipped_files
        record.cut_texts, record.privacy = reply.cut_texts, reply.privacy
        record.class_counts = reply.class_counts or record.class_counts
        if setup := reply.setup:
            setup.optimizer_elements = setup.optimizer_elements or record.setup.optimizer_elements
            record.setup = setup
            if setup.precision != setup.precision_asked:
                run.tell(f"This device cannot do {setup.precision_asked}: training in {setup.precision}.")
        for note in reply.notes:
            run.warn(NOTE_TEXT[note])
        if reply.skipped_files:
            run.tell(f"{site} skipped {reply.skipped_files} unreadable file(s); its log names them.")
        if reply.cut_texts:
            run.tell(f"{site} cut {counted(reply.cut_texts, 'text')} to data.max_length.")
    validation = {site: answer.reply.validation for site, answer in exchange.in_order()}
    scoring.record(run, federation.model, scores, validation)
    return scores


def final(federation: "Federation") -> Iterator[Exchange]:
    run, sites = federation.run, federation.sites
    model, number = federation.model, run.progress.round
    instructions = {site: federation.instruct(site, Evaluate, model, round=number, details=True) for site in sites}
    exchange = federation.exchange(instructions, federation.outgoing(model, sites))
    run.journal.emit("phase", text="scoring the final model")
    yield exchange
    check_the_model_sent(run, exchange)
    for site, answer in exchange.in_order():
        if not is_finite(answer.reply):
            exchange.refuse(site, "the loss on its test data is not finite")
    exchange.require_quorum("Scoring the final model")
    scores = take_scores(federation, exchange)
    scoring.save_model(run, model, scores, run.folder.model)
    cells = {site: answer.reply.confusion for site, answer in exchange.in_order()}
    confusion = scoring.confusion(cells, run.progress.labels.outputs) if run.progress.labels else None
    scoring.save_curves(run, scores)
    figures = {site: score.figures() for site, score in scores.items()}
    run.finish(figures, scoring.summary(scores), confusion, scoring.intervals(scores))
