"""The time to an event that not every patient has had. A sample's label is its time, and 1 if the event happened."""

import torch
from torch import Tensor

from sitefold.errors import InputError
from sitefold.tasks.base import Task, WeightedSum, is_zero_or_one


class Survival(Task):
    couples_samples = True

    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        """Cox's negative log partial likelihood for each event, with Breslow's rule for ties."""
        if scores.numel() != len(labels):
            raise self.misfit("of survival", scores, labels, "The model must give one number, the log risk")
        earlier, order = (-labels[:, 0]).sort(stable=True)  # so that all who are still at risk come first
        risks, events = scores.flatten()[order], labels[order, 1]
        at_risk = risks.logcumsumexp(0)[torch.searchsorted(earlier, earlier, right=True) - 1]
        return WeightedSum(((at_risk - risks) * events).sum(), events.sum())

    def check_labels(self, scores: Tensor, labels: Tensor, needed: int | None) -> None:
        if labels.shape[1:] != (2,) or not is_zero_or_one(labels[:, 1]) or not (labels[:, 0] >= 0).all():
            raise InputError(
                'With model.task = "survival", a sample\'s label is two numbers: its time, from 0, and then 1 if the '
                "event happened or 0 if not."
            )
