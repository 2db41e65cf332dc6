"""Causal language modelling. A label is its place's own token, as in transformers, and negative where none counts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sitefold.errors import InputError
from sitefold.tasks.base import IGNORED, Forward, Task, WeightedSum
from sitefold.tasks.readings import Reading
from sitefold.tensors import Arguments, Batch


class Generate(Task):
    built_in_losses = ("cross_entropy",)

    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        if scores.ndim != 3 or scores.shape[:2] != labels.shape or labels.is_floating_point():
            raise self.misfit("cross_entropy", scores, labels, "Give each place a label and all tokens' scores")
        # The labels are shifted, since shifting the scores would copy them.
        following = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        counted = following >= 0
        total = functional.cross_entropy(scores.flatten(0, 1), following.where(counted, IGNORED), reduction="sum")
        return WeightedSum(total, counted.sum())

    def weight_from_labels(self, batch: Batch) -> Tensor | None:
        return None if self.has_users_loss else (batch.labels[:, 1:] >= 0).sum()

    def reading_of(self, loss: WeightedSum, scores: Tensor, labels: Tensor) -> Reading:
        total, tokens = self.built_in_loss(scores, labels) if self.has_users_loss else loss
        return Reading(self.name, total, torch.as_tensor(tokens))

    def predict(self, forward: Forward, inputs: Arguments, classes: int) -> Any:
        raise InputError("Sitefold completes prompts only for a job on texts. Use `sitefold export-model`.")
