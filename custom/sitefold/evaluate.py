"""The one `evaluate()`: for every engine, for received and trained models, in a run and after it."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sitefold.data.base import Request, Samples
from sitefold.engines.base import Forward
from sitefold.messages import Score
from sitefold.models.objective import Objective
from sitefold.ranks import Ranks


@dataclass(frozen=True)
class Evaluation:
    score: Score
    confusion: list[tuple[int, int, int]] | None = None  # true class, predicted class, count


@torch.no_grad()
def evaluate(
    model: nn.Module,
    forward: Forward,
    objective: Objective,
    samples: Samples,
    ranks: Ranks,
    batch_size: int,
    confusion: bool = False,
) -> Evaluation:
    """Score each sample exactly once, in eval mode, shared over the ranks. Every rank gets the whole result."""
    if not len(samples):
        return Evaluation(Score())
    # Every rank runs equally many batches, or ZeRO-3 would hang. One with no sample left runs a filler, uncounted.
    parts = [
        batch.tensor_split(ranks.count)[ranks.rank]
        for batch in torch.arange(len(samples)).split(batch_size * ranks.count)
    ]
    requests = (Request(part if len(part) else torch.zeros(1, dtype=torch.int64)) for part in parts)
    sums: dict[str, Tensor] = {}
    pairs: Counter[tuple[int, int]] = Counter()
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        for part, batch in zip(parts, samples.batches(requests, ranks.device), strict=True):
            values, predicted = objective.score(forward, batch)
            if len(part):
                sums |= {name: value.double() + sums.get(name, 0) for name, value in values.items()}
                if confusion and predicted is not None:
                    pairs.update(zip(batch.labels.tolist(), predicted.tolist(), strict=True))
    finally:
        for module, training in modes.items():
            module.training = training
    own = Score(samples=sum(map(len, parts)), sums={name: float(value) for name, value in sums.items()})
    everyone = ranks.gather((own, pairs))
    cells = sum((counts for _, counts in everyone), Counter[tuple[int, int]]())
    return Evaluation(Score.total(score for score, _ in everyone), [(*cell, n) for cell, n in cells.items()] or None)
