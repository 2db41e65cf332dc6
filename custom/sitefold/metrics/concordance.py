"""Harrell's C: of two patients at one site, how often the one whose event came first had the higher risk.

Two events at one time are no pair, an event comes before a censoring at its time, and equal risks count half.
"""

from typing import TYPE_CHECKING

from sitefold.metrics.base import Interval, Metric, State, wilson

if TYPE_CHECKING:
    from torch import Tensor


class Concordance(Metric):
    """The state is the concordant pairs and all pairs; then, for the interval, sums of each patient's products."""

    tasks = decides = ("survival",)
    direction = 1
    size = 5
    whole = shows_labels = True  # the number of pairs all but gives that of events

    def update(self, scores: "Tensor", labels: "Tensor") -> "Tensor":
        import torch

        event = (labels[:, 1] > 0) & ~scores.isnan().any()
        turn = 2 * labels[:, 0].unique(return_inverse=True)[1] + ~event
        risk = scores.flatten().nan_to_num().unique(return_inverse=True)[1]
        as_first = _pairs(-turn, risk, torch.ones_like(event)) * event
        right, pairs = as_first + _pairs(turn, risk.max() - risk, event)  # each pair is here twice
        return torch.stack([right.sum() / 2, pairs.sum() / 2, right @ right, right @ pairs, pairs @ pairs])

    def interval(self, state: State) -> Interval | None:
        """Wilson's, for as many trials as give about the jackknife's variance."""
        right, pairs, right_right, right_pairs, pairs_pairs = state
        if not 0 < right < pairs:
            return None
        share = right / pairs
        spread = right_right - 2 * share * right_pairs + share**2 * pairs_pairs
        left = 1 - pairs_pairs / pairs / pairs / 2  # the share of the pairs that stay when a patient is left out
        trials = min(pairs, right * (pairs - right) / spread * left**2) if spread > 0 else pairs
        return wilson(share * trials, trials)


def _pairs(turn: "Tensor", rank: "Tensor", counted: "Tensor") -> "Tensor":
    """For each sample: of the counted ones with an earlier turn, how many have a lower rank; and how many there are.

    The earlier ones are a prefix in sorted order, and a prefix is a few blocks whose sizes are powers of two.
    """
    import torch

    turns, order = turn[counted].sort()
    earlier, ranks, span = torch.searchsorted(turns, turn), rank[counted][order], int(rank.max()) + 1
    lower = torch.zeros(len(turn), dtype=torch.float64)
    for level in range(len(ranks).bit_length()):
        keys = ((torch.arange(len(ranks)) >> level) * span + ranks).sort().values
        has_block = (earlier >> level) % 2 == 1
        block = (earlier[has_block] >> level) - 1
        sought = block * span + rank[has_block]
        found = torch.searchsorted(keys, sought) + torch.searchsorted(keys, sought, right=True)
        lower[has_block] += found.double() / 2 - (block << level)
    return torch.stack([lower, earlier.double()])
