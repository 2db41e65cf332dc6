"""The tasks. Where neither the job nor its data names one, the loss decides, or else the type of the labels."""

import torch
from torch import Tensor

from sitefold.data.base import Request, Samples
from sitefold.errors import InputError
from sitefold.settings import schema
from sitefold.tasks.base import Task
from sitefold.tasks.classify import Classify, Multilabel, OwnLoss
from sitefold.tasks.generate import Generate
from sitefold.tasks.regress import Regress
from sitefold.tasks.segment import Segment
from sitefold.tasks.survival import Survival

TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "own_loss": OwnLoss,
    "regress": Regress,
    "multilabel": Multilabel,
    "segment": Segment,
    "survival": Survival,
    "generate": Generate,
}
_USUAL_LOSS = {"mnist_cnn": "nll", "boolops": "own"}


def choose_task(model: schema.Model, labels: Tensor, by_data: str | None = None) -> Task:
    """`labels` are those of any batch, and `by_data` is the survey's task."""
    loss, named = model.loss or _USUAL_LOSS.get(model.name), model.task or by_data
    if named and loss in schema.BUILT_IN_LOSSES and loss not in TASKS[named].built_in_losses:
        raise InputError(f'The loss "{loss}" cannot serve the task {named}. Remove model.loss, or give "my_file:loss".')
    by_labels = "regress" if labels.is_floating_point() else "classify"
    by_loss = next((name for name, task in TASKS.items() if loss in task.built_in_losses), by_labels)
    name = "own_loss" if loss == "own" else named or by_loss
    return TASKS[name](name, model, loss, named)


def task_for(model: schema.Model, samples: Samples, by_data: str | None = None) -> Task:
    first = [Request(torch.zeros(1, dtype=torch.int64))]
    labels = next(samples.batches(first, torch.device("cpu"))).labels if samples else torch.zeros(0)
    return choose_task(model, labels, by_data)
