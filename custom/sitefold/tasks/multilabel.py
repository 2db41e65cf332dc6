"""Any number of labels for each sample: 1 where it has one, 0 where it has not, and -1 where nobody knows."""

import torch
from torch import Tensor
from torch.nn import functional

from sitefold.errors import InputError
from sitefold.tasks.base import Forward, Task, WeightedSum
from sitefold.tasks.readings import Reading, as_logits
from sitefold.tensors import Arguments, Batch


class Multilabel(Task):
    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        if scores.numel() != labels.numel():
            raise self.misfit("of multilabel", scores, labels, "The model must give one score for each label")
        scores, labels = self._logits(scores), labels.reshape(len(labels), -1).float()
        known = labels >= 0
        losses = functional.binary_cross_entropy_with_logits(
            scores, labels.where(known, 0), pos_weight=self.class_weights, reduction="none"
        )
        return WeightedSum(losses.where(known, 0).sum(), known.sum())

    def weight_from_labels(self, batch: Batch) -> Tensor | None:
        return None if self.has_users_loss else (batch.labels >= 0).sum()

    def check_labels(self, scores: Tensor, labels: Tensor, needed: int | None) -> None:
        if (labels > 1).any():
            raise InputError(
                f'With model.task = "multilabel", each label is 1, 0, or -1 for unknown, and one is {labels.max():g}. '
                "Give a row with a flag for each label."
            )

    def count_classes(self, labels: Tensor, classes: int) -> Tensor:
        rows = labels.reshape(len(labels), -1)
        return torch.stack([(rows == 0).sum(0), (rows > 0).sum(0)])

    def balancing(self, counts: Tensor) -> Tensor:
        """A label's positives weigh as much, together, as its negatives."""
        return (counts[0] / counts[1]).where(counts.all(0), 1)

    def read(self, scores: Tensor, labels: Tensor) -> Reading | None:
        return self.read_one_score_each(scores.reshape(len(labels), -1), labels.reshape(len(labels), -1))

    def predict(self, forward: Forward, inputs: Arguments, classes: int) -> Tensor:
        return self._logits(self.scores_to_predict(forward, inputs)).sigmoid()

    def _logits(self, scores: Tensor) -> Tensor:
        return as_logits(scores.reshape(len(scores), -1), self.returns, each=True)
