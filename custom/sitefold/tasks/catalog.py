"""The tasks. A job means the first that fits it."""

import torch
from torch import Tensor

from sitefold.data.base import Request, Samples
from sitefold.settings import schema
from sitefold.tasks.base import Task
from sitefold.tasks.classify import Classify
from sitefold.tasks.own_loss import OwnLoss
from sitefold.tasks.regress import Regress

TASKS: dict[str, type[Task]] = {
    "own_loss": OwnLoss,
    "regress": Regress,
    "classify": Classify,
}
_USUAL_LOSS = {"mnist_cnn": "nll", "boolops": "own"}


def choose_task(model: schema.Model, labels: Tensor) -> Task:
    """`labels` are those of any batch."""
    loss = model.loss or _USUAL_LOSS.get(model.name)
    return next(task(name, model, loss) for name, task in TASKS.items() if task.fits(loss, labels))


def task_for(model: schema.Model, samples: Samples) -> Task:
    first = (
        next(samples.batches([Request(torch.zeros(1, dtype=torch.int64))], torch.device("cpu"))) if samples else None
    )
    return choose_task(model, first.labels if first else torch.zeros(0))
