"""One batch's score: its loss, the states of its metrics, and the sums of the job's own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sitefold.errors import InputError
from sitefold.metrics import Metric
from sitefold.metrics.score import METRICS, Score
from sitefold.plugins import Target
from sitefold.tasks.objective import Forward, Objective, Reading, WeightedSum, aligned, main_tensor, summed
from sitefold.tasks.segment import full_size_overlaps
from sitefold.tensors import Batch


class Scored(NamedTuple):
    """A batch's score, still on its device."""

    sums: dict[str, WeightedSum]  # the loss, and the user's own metrics
    states: dict[str, Tensor]  # of each `Metric`, but for those that take a whole test set
    reading: Reading | None
    scores: Tensor | None = None  # as the model gave them

    def as_score(self, samples: int) -> Score:
        sums, weights = ({name: float(pair[side]) for name, pair in self.sums.items()} for side in (0, 1))
        return Score(
            samples=samples, sums=sums, weights=weights, states={k: s.tolist() for k, s in self.states.items()}
        )


def score_batch(task: Objective, forward: Forward, batch: Batch) -> Scored:
    """Run the model on a batch, and score it."""
    loss, outputs = task.run(forward, batch)
    sums, scores = {"loss": loss} | _users_sums(task, outputs, batch), main_tensor(outputs)
    if scores is None or not (reading := task.reading_of(loss, scores, batch.labels)):
        if task.own_metric:
            raise InputError("The metric of model.metrics needs outputs whose meaning is known. Set model.task.")
        return Scored(sums, {}, None, scores)
    by_batch = {name: one for name, one in metrics_for(task, reading).items() if not one.whole and name not in sums}
    states = {name: torch.as_tensor(one.update(*reading[1:])) for name, one in by_batch.items()}
    if own := task.own_metric:
        if own.targets and reading.target not in own.targets:
            raise InputError(f"The metric {own.name} is not for the task {reading.target}. Change one of them.")
        if own.name in states and (states[own.name].ndim != 1 or not own.is_state(states[own.name].tolist())):
            raise InputError(f"The metric {own.name} must give a flat state of its `size`, which is {own.size}.")
    if batch.full_mask and task.target == Target.MASK and task.rules.whole_inputs:
        states |= dict.fromkeys(states.keys() & METRICS.keys(), full_size_overlaps(reading.scores, batch.full_mask))
    return Scored(sums, states, reading, scores)


def metrics_for(task: Objective, reading: Reading) -> dict[str, Metric]:
    """The metrics that suit these scores and labels, by name."""
    found = {name: one for name, one in METRICS.items() if reading.target in one.targets}
    if task.own_metric:
        found[task.own_metric.name] = task.own_metric
    found = {name: one.about(task.positive) for name, one in found.items()}
    return {name: one for name, one in found.items() if one.applies(reading.scores, reading.labels)}


def _users_sums(task: Objective, outputs: Any, batch: Batch) -> dict[str, WeightedSum]:
    if not task.users_metrics:
        return {}
    if outputs is None:
        raise InputError("model.metrics needs the model's outputs. Return (loss, outputs) from the model.")
    values = task.users_metrics(*aligned(outputs, batch.labels))
    if not isinstance(values, Mapping):
        raise InputError(f"model.metrics returned a {type(values).__name__}. Return a dict of names and values.")
    if taken := [name for name in ("loss", "samples") if name in values]:
        raise InputError(f"model.metrics returns {taken[0]!r}, which Sitefold reports ittask. Rename it.")
    return {str(name): summed(value, batch.labels, f"The metric {name!r}") for name, value in values.items()}
