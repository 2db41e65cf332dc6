"""Scoring a model on a site's samples: for every engine, for received and trained models, in a run and after it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from sitefold.data.base import Request, Samples
from sitefold.engines.base import Forward
from sitefold.metrics.score import Evaluation, Score
from sitefold.plugins import Target
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.stalls import note_step
from sitefold.tasks.objective import Objective, Reading, Scored, metrics_for, score_batch
from sitefold.tasks.trial import TrialConditions, try_task

# The most outputs kept for metrics of a whole test set, such as the AUC: in any round; and where they are needed.
_MOST_SCORES, _MOST_IF_NEEDED = 2**22, 2**27


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put a model into eval mode, and afterwards each of its modules back into the mode that it had."""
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
    task: Objective,
    samples: Samples,
    ranks: Ranks,
    batch_size: int,
    details: bool = False,
) -> Evaluation:
    """Score each sample exactly once, in eval mode, shared over the ranks. Every rank gets the whole result.

    `details` adds the confusion counts, and the bulky states that `model.best_by` does not need.
    """
    if not len(samples):
        return Evaluation(Score())
    # Every rank runs equally many batches, or ZeRO-3 would hang. One with no sample left runs a filler, uncounted.
    batches = torch.arange(len(samples)).split(batch_size * ranks.count)
    parts = [batch.tensor_split(ranks.count)[ranks.rank] for batch in batches]
    requests = (Request(part if len(part) else torch.zeros(1, dtype=torch.int64)) for part in parts)
    scored: list[tuple[int, Scored]] = []  # left on the device, so that the host never waits for it
    kept: list[tuple[Tensor, Tensor, Tensor]] = []  # rows, scores and labels
    pairs: Counter[tuple[int, int]] = Counter()
    with in_eval_mode(model):
        if not task.returns:  # outside a run: learn what the outputs and the loss are, and ask nothing
            conditions = TrialConditions(batch_size, cuts_training=False, cuts_scoring=True, test_samples=len(samples))
            try_task(task, forward, samples, ranks.device, conditions, strict=False)
        for part, batch in zip(parts, samples.batches(requests, ranks.device), strict=True):
            one = score_batch(task, forward, batch)
            note_step()
            if not len(part):
                del one
                continue
            scored.append((len(part), one._replace(reading=None, scores=None)))
            reading = one.reading
            if one.scores is not None and _needs_all_outputs(task, reading, len(samples), details):
                outputs, labels = (each.to("cpu", non_blocking=True, copy=True) for each in (one.scores, batch.labels))
                kept.append((part, outputs, labels))
            if details and reading and reading.target == Target.CLASS:
                pairs.update(zip(reading.labels.tolist(), reading.scores.argmax(1).tolist(), strict=True))
            del one, reading  # or the next batch would run beside these outputs
    mine = Score.total(one.as_score(size) for size, one in scored)  # this waits for the copies too
    scores, counts, pieces = zip(*ranks.gather((mine, pairs, kept)), strict=True)
    score = Score.total(scores)
    if any(pieces):
        rows, outputs, labels = map(torch.cat, zip(*chain(*pieces), strict=True))
        order = rows.argsort() if ranks.count > 1 else slice(None)
        _add_whole_set_metrics(score, task, outputs[order], labels[order], ranks.device, details)
    cells = sum(counts, Counter[tuple[int, int]]())
    return Evaluation(score, [(true, guess, n) for (true, guess), n in cells.items() if true >= 0] or None)


def _needs_all_outputs(task: Objective, reading: Reading | None, samples: int, details: bool) -> bool:
    """Whether to keep every batch's outputs, for a loss or metric that takes the whole test set at once."""
    if task.couples_samples or not reading:
        return task.couples_samples
    names = [name for name, metric in metrics_for(task, reading).items() if metric.whole]
    most = _MOST_IF_NEEDED if details or task.criterion.name in names else _MOST_SCORES
    return bool(names) and samples * reading.scores.shape[1:].numel() <= most


def _add_whole_set_metrics(
    score: Score, task: Objective, outputs: Tensor, labels: Tensor, device: torch.device, details: bool
) -> None:
    if task.couples_samples:
        loss = task.loss_of(outputs.to(device), labels.to(device))
        # Sites count by their samples: the loss's own weight, such as a count of events, may be a secret.
        score.weights["loss"] = weight = float(score.samples if loss.weight else 0)
        score.sums["loss"] = float(loss.sum) / float(loss.weight) * weight if weight else 0.0
    if not (reading := task.read(outputs, labels)):
        return
    for name, metric in metrics_for(task, reading).items():
        if not metric.whole or name in score.sums:
            continue
        if not metric.bulky or details or name == task.criterion.name:
            score.states[name] = torch.as_tensor(metric.update(reading.scores, reading.labels)).tolist()
        if metric.bulky and (figure := metric.exact(reading.scores, reading.labels)) is not None:
            score.site_figures[name] = figure
