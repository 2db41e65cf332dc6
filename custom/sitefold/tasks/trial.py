"""Trying a task on a few real samples before training, so that what would be silently wrong is refused."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sitefold.data.base import Request, Samples
from sitefold.data.sample_seeds import globals_restored, seed_globals
from sitefold.errors import InputError, SitefoldError
from sitefold.messages import Note
from sitefold.metrics.score import Score
from sitefold.tasks.base import Forward, Task
from sitefold.tensors import Batch

_MOST_SAMPLES = 32
_SUM_AND_WEIGHT = "Return a sum and its weight, such as `losses.sum(), weights.sum()`"


@dataclass(frozen=True)
class Use:
    """How a site will use the task."""

    batch_size: int  # the most samples that one rank takes at once
    cuts_training: bool  # over ranks, or by accumulation
    cuts_scoring: bool  # over ranks, batches or sites
    outputs: int | None = None  # as many as the labels need
    rounding: float = 1e-3  # by how much the model's own arithmetic may vary with the batch


@torch.no_grad()
def try_task(task: Task, forward: Forward, samples: Samples, device: torch.device, use: Use) -> list[Note]:
    """`forward` is in eval mode. Every rank tries the same samples. Returns what the user should be told."""
    batch = next(samples.batches([Request(_varied(samples, min(_MOST_SAMPLES, max(4, use.batch_size))))], device))
    with globals_restored():
        notes = task.examine(forward, batch, use.outputs)
        varying = _depending_on_the_cut(task, forward, batch, use.rounding) if task.has_users_code else []
    if "loss" in varying and use.cuts_training:
        raise InputError(
            f"The loss ({task.loss_name}) is not a mean over samples: it changes with how a batch is cut, and ranks "
            f"and accumulation cut it. {_SUM_AND_WEIGHT}; a model returns them as ((sum, weight), outputs). If it "
            "needs the whole batch at once, set train.ranks = 1 and train.accumulation = 1."
        )
    if (metrics := [name for name in varying if name != "loss"]) and use.cuts_scoring:
        raise InputError(
            f"The metric {metrics[0]!r} of model.metrics is not a mean over samples: it changes with how the test data "
            f"is cut into batches, ranks and sites. {_SUM_AND_WEIGHT}, or a mean such as the squared error."
        )
    return [*notes, "batch_loss"] if "loss" in varying and use.cuts_scoring else notes


def _varied(samples: Samples, count: int) -> Tensor:
    """Spread over the data, with as many classes as fit, each class's samples side by side."""
    labels = samples.class_labels()
    if labels is None:
        return torch.linspace(0, len(samples) - 1, min(count, len(samples))).long()
    ordered, rows = labels.sort(stable=True)
    place_in_class = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return rows[place_in_class.argsort(stable=True)[:count].sort().values]


def _depending_on_the_cut(task: Task, forward: Forward, batch: Batch, rounding: float) -> list[str]:
    """The sums, by name, whose mean over the batch's pieces is not that of the whole."""
    trials = [(forward, batch, rounding)]
    if (outputs := task.outputs_for_users_code(forward, batch)) is not None:
        # An untrained model scores all samples alike, which hides any weighting. So made-up outputs are tried too.
        seed_globals(0)
        made_up = (torch.rand if outputs.min() >= 0 else torch.randn)(outputs.shape).to(outputs.device)
        trials = [(lambda given: given, Batch.of([one], batch.labels), 1e-4) for one in (outputs.float(), made_up)]
    varying: list[str] = []
    for call, whole, tolerance in trials:
        first, again = (_figures(task, call, [whole], seed) for seed in (0, 1))
        cut = _figures(task, call, whole.split(2 if len(whole) > 3 else 1), 0)
        varying += [
            name
            for name, value in first.items()
            # One that draws random numbers cannot be judged.
            if _close(value, again.get(name), 1e-6) and not _close(value, cut.get(name), tolerance)
        ]
    return list(dict.fromkeys(varying))


def _figures(task: Task, forward: Forward, pieces: list[Batch], seed: int) -> dict[str, float | None]:
    """Empty where the user's code raises: `examine` has shown that it takes a real, whole batch."""
    seed_globals(seed)
    try:
        total = Score.total(task.score(forward, piece).as_score(len(piece)) for piece in pieces)
    except SitefoldError:
        raise
    except Exception:
        return {}
    return {name: value for name, value in (total.figures() or {}).items() if name in total.sums}


def _close(first: float | None, second: float | None, tolerance: float) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-6)
