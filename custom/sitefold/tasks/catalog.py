"""The tasks. A job that names none, and whose data does not, means the first that fits it."""

import torch
from torch import Tensor

from sitefold.data.base import Request, Samples
from sitefold.errors import InputError
from sitefold.settings import schema
from sitefold.tasks.base import Task
from sitefold.tasks.classify import Classify
from sitefold.tasks.generate import Generate
from sitefold.tasks.multilabel import Multilabel
from sitefold.tasks.own_loss import OwnLoss
from sitefold.tasks.regress import Regress
from sitefold.tasks.segment import Segment
from sitefold.tasks.survival import Survival

TASKS: dict[str, type[Task]] = {
    "own_loss": OwnLoss,
    "regress": Regress,
    "classify": Classify,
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
    name = named if named and loss != "own" else next(name for name, task in TASKS.items() if task.fits(loss, labels))
    task = TASKS[name](name, model, loss)
    task.named = named
    return task


def task_for(model: schema.Model, samples: Samples, by_data: str | None = None) -> Task:
    first = (
        next(samples.batches([Request(torch.zeros(1, dtype=torch.int64))], torch.device("cpu"))) if samples else None
    )
    return choose_task(model, first.labels if first else torch.zeros(0), by_data)
