"""Adding sites' scores up, and deciding which model is best."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from sitefold.messages import Reply
from sitefold.metrics.catalog import METRICS
from sitefold.metrics.score import Score


def overall(scores: Mapping[str, Score]) -> dict[str, Any] | None:
    """The means over all these sites' test data, and whose data that is."""
    means = Score.total(scores.values()).figures()
    return means and means | {"sites": [site for site, score in scores.items() if score.samples]}


def beats(new: Mapping[str, Score], old: Mapping[str, Score] | None) -> bool:
    """On the sites that scored both: a hard site's absence makes no model best."""
    if old is None:
        return _merit(new, list(new)) is not None
    common = [site for site in new if site in old]
    challenger, holder = _merit(new, common), _merit(old, common)
    return challenger is not None and (holder is None or challenger > holder)


def _merit(scores: Mapping[str, Score], sites: list[str]) -> list[float] | None:
    means = Score.total(scores[site] for site in sites).figures()
    if not means or means.get("loss") is None:
        return None
    return [metric.direction * (means.get(name) or 0.0) for name, metric in METRICS.items()]


def confusion(replies: Mapping[str, Reply], outputs: int) -> dict[str, Any] | None:
    sharing = {site: reply.confusion for site, reply in replies.items() if reply.confusion is not None}
    counts: Counter[tuple[int, int]] = Counter()
    for cells in sharing.values():
        counts.update({(true, guess): count for true, guess, count in cells if max(true, guess) < outputs})
    return {"sites": list(sharing), "counts": [[*cell, n] for cell, n in sorted(counts.items())]} if counts else None
