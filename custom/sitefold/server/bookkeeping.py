"""What a round adds to the run's record."""

import time
import uuid
from collections.abc import Mapping
from typing import Any

from sitefold.metrics.score import finite
from sitefold.runs.progress import Progress
from sitefold.server.exchange import Exchange


def progress_after(
    before: Progress, exchange: Exchange, norms: Mapping[str, float], aggregate_seconds: float
) -> Progress:
    """A copy: if this round cannot be saved, the result must still describe the last one that was.

    `norms` are those of the updates that counted.
    """
    progress = before.model_copy(deep=True)
    progress.round, progress.origin = exchange.round, uuid.uuid4().hex
    rows: dict[str, Any] = {}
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
            rows[site] |= {"local": reply.local.figures(), "train_loss": finite(reply.train_loss)}
            rows[site] |= {"steps": reply.steps or 0, "update_norm": finite(norms[site])}
    timing = {
        "seconds": round(time.monotonic() - exchange.started, 3),
        "aggregate_seconds": round(aggregate_seconds, 3),
    }
    progress.unscored = {"round": progress.round, **timing, "global": None, "sites": rows, "missed": exchange.faults}
    return progress
