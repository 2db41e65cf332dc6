"""What a round adds to the run's record."""

import time
import uuid
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from sitefold.data.names import some_of
from sitefold.metrics.score import finite
from sitefold.runs.progress import Progress
from sitefold.server.exchange import Exchange
from sitefold.server.liveness import TOO_SLOW
from sitefold.server.model import GlobalModel

if TYPE_CHECKING:
    from sitefold.server.run import Run

STUCK = (
    "no weight changed at any site, although they trained. Check that the loss depends on the model's parameters, "
    "that the optimizer holds them, and that the learning rate is not too small."
)


def progress_after(
    before: Progress, exchange: Exchange, norms: Mapping[str, float], aggregate_seconds: float
) -> Progress:
    """A copy: if this round cannot be saved, the result must still describe the last one that was.

    `norms` are those of the updates that counted.
    """
    progress = before.model_copy(deep=True)
    progress.round, progress.origin = exchange.round, uuid.uuid4().hex
    rows: dict[str, Any] = {}
    is_cox = progress.labels and progress.labels.task == "survival"
    for site, answer in exchange.in_order():
        reply, record, joined = answer.reply, progress.sites[site], site in norms
        sent, received = answer.size * joined, exchange.downloads.get(site, 0)
        record.bytes_sent += sent
        record.bytes_received += received
        rows[site] = {"joined": joined, "seconds": reply.seconds, "bytes_sent": sent, "bytes_received": received}
        record.finished |= site in exchange.voters and reply.finished
        if joined:
            record.train_samples, record.last_joined = reply.samples, progress.round
            record.rounds_joined += 1
            progress.learned |= not reply.stuck and not (is_cox and reply.train_loss is None)  # as with no event
            rows[site] |= {"local": reply.local.figures(), "train_loss": finite(reply.train_loss)}
            rows[site] |= {"steps": reply.steps or 0, "update_norm": finite(norms[site])}
    timing = {
        "seconds": round(time.monotonic() - exchange.started, 3),
        "aggregate_seconds": round(aggregate_seconds, 3),
    }
    progress.unscored = {"round": progress.round, **timing, "global": None, "sites": rows, "missed": exchange.faults}
    return progress


def remark(
    run: "Run",
    model: GlobalModel,
    exchange: Exchange,
    counted: list[str],
    was_fixed: Collection[str],
    suspect: str | None,
) -> None:
    """What the user should hear about a round that went through."""
    if counted and all(exchange.answers[site].reply.stuck for site in counted):
        run.warn(f"Warning: in round {exchange.round} {STUCK}")
    if moved := [key for key in model.layout.unfrozen if key in was_fixed]:
        run.tell(f"Held to be fixed, these moved in round {exchange.round} and are shared from now: {some_of(moved)}.")
    if suspect and len(counted) > 1:
        run.warn(f"Warning: in round {exchange.round} the update of {suspect} dwarfed the model and all the others.")
    for site, cause in exchange.faults.items():
        missed = exchange.round - run.progress.sites[site].last_joined
        if cause in TOO_SLOW and missed >= min(2, run.job.settings.federation.rounds):
            run.warn(
                f"Warning: {site} is too slow for federation.round_timeout, and round after round goes without it."
            )
    for site in counted:
        had, has = run.progress.sites[site].train_samples, exchange.answers[site].reply.samples
        if had not in (None, has) and not run.job.settings.train.script:
            run.warn(f"Since round {exchange.round}, {site} has {has:,} training samples; it had {had:,}.")
