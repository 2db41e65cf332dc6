"""Choosing a job's task, and weighting its classes for training."""

import copy
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sitefold.config import schema
from sitefold.data.base import LabelledRows, Request, Samples
from sitefold.data.names import name_key, some_of
from sitefold.errors import InputError
from sitefold.protocol.summaries import AgreedSchema
from sitefold.tasks.base import Task
from sitefold.tasks.classify import Classify, Multilabel, OwnLoss
from sitefold.tasks.generate import Generate
from sitefold.tasks.regress import Regress, Survival
from sitefold.tasks.segment import Segment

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
_SCAN_BATCH = 64


def choose_task(model: schema.Model, labels: Tensor, by_data: str | None = None) -> Task:
    """`labels` are those of any batch, and `by_data` is the schema's task.

    Where neither the job nor its data names one, the loss decides, or else the type of the labels.
    """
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


def for_training(task: Task, model: schema.Model, samples: Samples, agreed: AgreedSchema, device: torch.device) -> Task:
    """With `model.class_weights`. They shape only the training loss, so a reported one means the same everywhere."""
    if model.class_weights is None:
        return task
    if task.has_users_loss:
        raise InputError("model.class_weights is for the built-in loss. Weigh the classes in your own model.loss.")
    classes = model.outputs or agreed.outputs
    labels = _all_labels(samples)
    counts = task.count_classes(next(labels), classes)  # which refuses labels that are no classes
    if model.class_weights == "balanced":
        weights = task.balancing(sum((task.count_classes(more, classes) for more in labels), counts))
    else:
        weights = _by_name(model.class_weights, agreed.classes or [], classes)
    weighted = copy.copy(task)
    weighted.class_weights, weighted.weighs_samples = weights.to(device, torch.float32), False
    return weighted


def _by_name(given: Mapping[str, float], names: list[str], classes: int) -> Tensor:
    names = names or [str(label) for label in range(classes)]
    label_of, weights, named = {name_key(name): label for label, name in enumerate(names)}, torch.ones(classes), set()
    for name, weight in given.items():
        if (label := label_of.get(name_key(name))) is None:
            raise InputError(f"model.class_weights names {name!r}, which is no class. They are {some_of(names, 12)}.")
        if label in named:
            raise InputError(f"model.class_weights names the class {names[label]!r} twice. Keep one.")
        named.add(label)
        weights[label] = weight
    if not weights.any():
        raise InputError("model.class_weights are all 0, so nothing would be learned. Raise one.")
    return weights


def _all_labels(samples: Samples) -> Iterator[Tensor]:
    """Without reading the inputs, where that can be done."""
    if (classes := samples.class_labels()) is not None:
        yield classes
    elif isinstance(samples, LabelledRows):
        yield from (samples.labels[rows] for rows in samples.rows.split(_SCAN_BATCH))
    else:
        requests = map(Request, torch.arange(len(samples)).split(_SCAN_BATCH))
        yield from (batch.labels for batch in samples.batches(requests, torch.device("cpu")))
