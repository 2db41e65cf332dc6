"""A class for each sample, or for each of its pixels."""

import torch
from torch import Tensor
from torch.nn import functional

from sitefold.errors import InputError
from sitefold.messages import Note
from sitefold.metrics.accuracy import are_classes
from sitefold.tasks.base import Forward, Task, WeightedSum, required_tensor
from sitefold.tasks.readings import Reading
from sitefold.tensors import Arguments, Batch

_VOID, _IGNORED = 255, -100
_OWN_BCE = "give a model.loss of your own, such as binary_cross_entropy_with_logits"


class Classify(Task):
    built_in_losses = ("cross_entropy", "nll", "own")
    _classes, _has_unlabelled = 0, False  # as `check_labels` found

    @staticmethod
    def fits(loss: str | None, labels: Tensor) -> bool:
        return loss in ("cross_entropy", "nll") or not labels.is_floating_point()

    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        name = self.loss_name or "cross_entropy"
        weight: Tensor | int = len(labels)
        if labels.is_floating_point():
            if name == "nll" or labels.shape != scores.shape or labels.ndim < 2:
                raise self.misfit(name, scores, labels, 'Give classes as integers, or set model.loss = "mse"')
            weight = len(labels) * scores.shape[2:].numel()
        elif scores.ndim < 2 or scores.shape[:1] + scores.shape[2:] != labels.shape:
            several = f". For several labels a sample, set model.outputs and {_OWN_BCE}" * (labels.ndim == 2)
            raise self.misfit(name, scores, labels, f"The model must give one score for each class{several}")
        elif labels.ndim > 1 or self._has_unlabelled:
            counted = _counted(labels, scores.shape[1])
            labels, weight = labels.where(counted, _IGNORED), counted.sum()
        if self.class_weights is not None:
            weight = self._weight_of(labels)
        loss = functional.nll_loss if name == "nll" else functional.cross_entropy
        return WeightedSum(loss(scores, labels, self.class_weights, reduction="sum"), weight)

    def weight_from_labels(self, batch: Batch) -> Tensor | None:
        built_in = not self.has_users_loss and not batch.labels.is_floating_point()
        return self._weight_of(batch.labels) if built_in else None

    def _weight_of(self, labels: Tensor) -> Tensor:
        counted = _counted(labels, self._classes)
        return (counted if self.class_weights is None else self.class_weights[labels * counted] * counted).sum()

    def count_classes(self, labels: Tensor, classes: int) -> Tensor:
        if labels.is_floating_point():
            raise InputError("model.class_weights needs labels that are class numbers, not probabilities. Remove it.")
        return torch.bincount(labels[_counted(labels, classes)], minlength=classes)

    def check_labels(self, scores: Tensor, labels: Tensor, needed: int | None) -> list[Note]:
        self._classes, self._has_unlabelled = scores.shape[1] if scores.ndim > 1 else 0, bool((labels < 0).any())
        if labels.is_floating_point():
            if labels.shape == scores.shape and labels.ndim > 1 and (labels.sum(1) - 1).abs().max() > 0.01:
                raise InputError(
                    "cross_entropy takes float labels as probabilities, and these do not add up to 1. "
                    f"For several labels a sample, or a mask of 0 and 1, {_OWN_BCE}."
                )
        elif labels.ndim > 1 and (needed == 1 or self._classes == 1) and (labels == _VOID).any():
            raise InputError(
                f"The masks hold only 0 and {_VOID}, and {_VOID} marks void pixels. If it is the foreground, make it 1."
            )
        elif needed and 0 < self._classes < needed:
            raise InputError(
                f"The labels have {needed} classes, and the model gives {self._classes} score(s). "
                f"Correct model.outputs or the model; for a single score, {_OWN_BCE}."
            )
        return []

    def read(self, scores: Tensor, labels: Tensor) -> Reading | None:
        if are_classes(scores, labels):
            return Reading("classify", scores, labels)
        return self.read_one_score_each(scores, labels, "unknown")

    def predict(self, forward: Forward, inputs: Arguments, classes: int) -> Tensor:
        scores = required_tensor(self.call(forward, inputs))
        scores = scores.unsqueeze(1) if scores.ndim == 1 else scores
        forms = torch.zeros(1).long(), torch.zeros(1)
        if scores.shape[1:] == (1,) and classes == 2 and self.meaning(scores, *forms) == "logit":
            return torch.cat([-scores, scores], 1).sigmoid()
        if scores.ndim != 2 or scores.shape[1] < classes:
            raise InputError(
                f"The model gives {list(scores.shape[1:])} values for {classes} classes, and Sitefold cannot tell what "
                "they mean. Load model.safetensors in a script of your own."
            )
        return scores if self.are_probabilities(scores) else scores.softmax(1)

    def are_probabilities(self, scores: Tensor) -> bool:
        return self.has_users_loss and bool(scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.01)


def _counted(labels: Tensor, classes: int) -> Tensor:
    """All but the void ones: negative, or 255 in a mask where that is no class."""
    return (labels >= 0) & (labels != _VOID) if classes <= _VOID and labels.ndim > 1 else labels >= 0
