"""Updates that are finite and still ruin the model, and whose they were."""

import math
import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sitefold.errors import RunError
from sitefold.server.exchange import Exchange
from sitefold.server.model import GlobalModel

if TYPE_CHECKING:
    from sitefold.server.run import Run

# How many times an update's norm is that of both the model and the other sites' updates.
REFUSED_FROM, SUSPECT_FROM = 1000, 10
BUFFERS_REFUSED_FROM = 10**12  # an honest running variance follows the units of a site's data


def runaway(norms: Mapping[str, float], model: GlobalModel, times: float) -> str | None:
    if not norms:
        return None
    *others, largest = sorted(norms, key=norms.__getitem__)
    usual = statistics.median_low(norms[site] for site in others) if others else 0.0
    return largest if norms[largest] > times * max(usual, 1.0) and norms[largest] > times * model.norm() else None


def check_the_model_sent(run: "Run", exchange: Exchange) -> None:
    """Sites score a round's model only in the next exchange. If that shows it ruined, its round is taken back."""
    if not (progress := run.progress).round:
        return
    finite = {site: is_finite(reply) for site, reply in exchange.replies.items() if reply.received.samples}
    newly = [site for site, fine in finite.items() if not fine and progress.sites[site].scored_finite]
    if newly and (progress.suspect or not any(finite.values())):
        symptom = f"its loss at {', '.join(newly)} is not finite"
    elif progress.suspect and exchange.diverged and not exchange.quorate:
        symptom = f"training from it diverged at {', '.join(exchange.diverged)}"
    else:
        return
    rows = (progress.unscored or {}).get("sites", {})
    sizes = ", ".join(f"{site} {row['update_norm']:.3g}" for site, row in rows.items() if row.get("update_norm"))
    cause = f"{progress.suspect} is at fault: its update was enormous" if progress.suspect else "Training diverged"
    message = f"Round {progress.round} ruined the model: {symptom}. {cause}. The updates' norms: {sizes}."
    if run.take_back():
        message += f" The run is set back to round {run.progress.round}, and --resume goes on from there."
    raise RunError(f"{message} A lower train.lr, train.clip or federation.max_update_norm can prevent this.")


def is_finite(reply: Any) -> bool:
    return math.isfinite(reply.received.sums.get("loss", 0.0))
