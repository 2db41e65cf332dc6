"""Trying a task on a few real samples before training, so that what would be silently wrong is refused."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sitefold.data.base import Request, Samples
from sitefold.data.sample_seeds import globals_restored
from sitefold.errors import InputError
from sitefold.messages import Note
from sitefold.tasks.base import Forward, Task
from sitefold.tasks.cuts import depending_on_the_cut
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
def try_task(
    task: Task, forward: Forward, samples: Samples, device: torch.device, use: Use, first_format: int = 2
) -> list[Note]:
    """`forward` is in eval mode. Every rank tries the same samples. Returns what the user should be told."""
    count = min(_MOST_SAMPLES, use.batch_size, len(samples))
    batch = next(samples.batches([Request(_varied(samples, count - count % 2 * (count > 1)))], device))
    with globals_restored():
        try:
            return task.examine(forward, batch, use.outputs) + _check_cuts(task, forward, batch, use)
        except InputError:
            if first_format > 1:
                raise
            task.learn_weighing(forward, batch)  # a run that began with no trial must still resume
            return ["let_pass"]


def _check_cuts(task: Task, forward: Forward, batch: Batch, use: Use) -> list[Note]:
    varying = depending_on_the_cut(task, forward, batch, use.rounding) if task.has_users_code else []
    if task.couples_samples:  # such a loss is never given a part
        varying = [name for name in varying if name != "loss"]
    if "loss" in varying and task.has_users_loss and not task.weighs_samples:
        raise InputError(
            f"The loss ({task.loss_name}) gives a pair, which means (sum, weight), and its sum does not add up over "
            'the parts of a batch. Sum it, with reduction="sum", or return the mean alone.'
        )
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
    return ["batch_loss"] if "loss" in varying and use.cuts_scoring else []


def _varied(samples: Samples, count: int) -> Tensor:
    """Spread over the data, with as many classes as fit, each class's samples side by side."""
    labels = samples.class_labels()
    if labels is None:
        return torch.linspace(0, len(samples) - 1, count).long()
    ordered, rows = labels.sort(stable=True)
    place_in_class = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return rows[place_in_class.argsort(stable=True)[:count].sort().values]
