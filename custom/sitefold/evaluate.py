"""The one `evaluate()`: for every engine, for received and trained models, in a run and after it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from sitefold.data.base import Request, Samples
from sitefold.engines.base import Forward
from sitefold.metrics.score import Score
from sitefold.ranks import Ranks
from sitefold.tasks.base import Scored, Task


@dataclass(frozen=True)
class Evaluation:
    score: Score
    confusion: list[tuple[int, int, int]] | None = None  # true class, predicted class, count


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train()  # a layer may undo there what it did for eval mode, such as merging or caching weights
        for module, training in modes.items():
            module.training = training


@torch.no_grad()
def evaluate(
    model: nn.Module,
    forward: Forward,
    task: Task,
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
    scored: list[tuple[int, Scored]] = []  # left on the device, so that the host never waits for it
    pairs: Counter[tuple[int, int]] = Counter()
    with in_eval_mode(model):
        for part, batch in zip(parts, samples.batches(requests, ranks.device), strict=True):
            one = task.score(forward, batch)
            if len(part):
                scored.append((len(part), one))
                if confusion and one.classes is not None:
                    pairs.update(zip(batch.labels.tolist(), one.classes.tolist(), strict=True))
    everyone = ranks.gather((Score.total(one.as_score(size) for size, one in scored), pairs))
    cells = sum((counts for _, counts in everyone), Counter[tuple[int, int]]())
    return Evaluation(
        Score.total(score for score, _ in everyone), [(*cell, n) for cell, n in cells.items() if cell[0] >= 0] or None
    )
