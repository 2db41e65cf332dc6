"""What a round adds to the run's record."""

import time
import uuid
from typing import Any

from sitefold.metrics.score import finite
from sitefold.runs.progress import Progress
from sitefold.server.exchange import Exchange


def progress_after(before: Progress, exchange: Exchange, aggregate_seconds: float) -> Progress:
    """A copy: if this round cannot be saved, the result must still describe the last one that was."""
    progress = before.model_copy(deep=True)
    progress.round, progress.origin = exchange.round, uuid.uuid4().hex
    rows: dict[str, Any] = {}
    for site, answer in exchange.in_order():
        reply, record, joined = answer.reply, progress.sites[site], site in exchange.voters
        sent, received = answer.size * joined, exchange.downloads.get(site, 0)
        record.bytes_sent += sent
        record.bytes_received += received
        rows[site] = {"joined": joined, "seconds": reply.seconds, "bytes_sent": sent, "bytes_received": received}
        if joined:
            record.train_samples, record.finished = reply.samples, reply.finished
            record.rounds_joined += 1
            record.joined_before, record.last_joined = record.last_joined, progress.round
            rows[site] |= {"local": reply.local.figures(), "train_loss": finite(reply.train_loss), "steps": reply.steps}
    timing = {
        "seconds": round(time.monotonic() - exchange.started, 3),
        "aggregate_seconds": round(aggregate_seconds, 3),
    }
    progress.unscored = {"round": progress.round, **timing, "global": None, "sites": rows, "missed": exchange.faults}
    return progress
