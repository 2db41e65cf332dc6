"""The objectives that predict numbers: regression, and the log risk of survival."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sitefold.data.base import Request, Samples
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import Scale
from sitefold.tasks.objective import Forward, Objective, Reading, WeightedSum, is_zero_or_one
from sitefold.tensors import Arguments

_MOST_CLASSES = 32


class ValuesObjective(Objective):
    """Regression, by the squared or the absolute error."""

    target = Target.VALUES
    scale: Tensor | None = None  # the means, and the deviations

    def call(self, forward: Forward, inputs: Arguments) -> Any:
        """Outputs in the targets' own unit, whose gradient is that of the loss on scaled targets."""
        outputs = super().call(forward, inputs)
        if self.scale is None:
            return outputs
        (mean, deviation), scaled = self.scale, outputs.float()
        carrier = scaled if self.loss_name == "l1" else scaled / deviation
        return (mean + deviation * scaled).detach() + (carrier - carrier.detach())

    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        if scores.squeeze().shape != labels.squeeze().shape:
            raise self.shape_error(self.loss_name or "mse", scores, labels, "They must match: check model.outputs")
        distance = functional.l1_loss if self.loss_name == "l1" else functional.mse_loss
        return WeightedSum(distance(scores, labels.float().reshape(scores.shape)) * len(labels), len(labels))

    def check_labels(self, scores: Tensor, labels: Tensor, needed: int | None) -> None:
        if self.loss_name or self.named:
            return
        values, is_map = labels.unique(), labels.ndim > 2 and labels[0].numel() > 1
        class_map = is_map and len(values) <= _MOST_CLASSES and bool((values == values.round()).all())
        within_unit = is_map and values[0] >= 0 and values[-1] <= 1
        few_levels = labels[0].numel() > 1 and len(values) <= 3 < labels.numel() // 2  # smoothed, or -1 for unknown
        if is_zero_or_one(values) or class_map or within_unit or few_levels:
            flat = Target.FLAGS if labels[0].numel() > 1 else Target.CLASS
            likely = Target.MASK if is_map else flat
            raise InputError(
                f'The labels are floats that could be classes. Say what they are: model.task = "{likely}" or "regress".'
            )

    def read(self, scores: Tensor, labels: Tensor) -> Reading | None:
        return self.read_one_score_each(scores, labels)


@torch.no_grad()
def scale_targets(
    task: Objective, scale: Scale | None, model: nn.Module, forward: Forward, samples: Samples, device: torch.device
) -> None:
    """Have the task read outputs as standardised targets. Refuse a model that does not end in the scaled layer."""
    if not scale or not isinstance(task, ValuesObjective):
        return
    batch, mark = next(samples.batches([Request(torch.zeros(1, dtype=torch.int64))], device)), -1024.0
    with model.get_submodule(scale.head).register_forward_hook(lambda *call: torch.full_like(call[2], mark)):
        outputs = task.call(forward, batch.arguments)
    if not (isinstance(outputs, Tensor) and (outputs == mark).all()):
        raise InputError(
            f"The targets are scaled in the model's last linear layer, {scale.head}, and the model returns something "
            "else than that layer's output. Return it as it is, or give the targets in a unit from 1 to 100."
        )
    task.scale = torch.tensor([scale.mean, scale.deviation], device=device)


class EventObjective(Objective):
    """The time to an event that not every patient has had. A label is its time, and 1 if the event happened."""

    target = Target.EVENT

    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        """Cox's negative log partial likelihood for each event, with Breslow's rule for ties."""
        if scores.numel() != len(labels):
            raise self.shape_error("of survival", scores, labels, "The model must give one number, the log risk")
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

    def check_learnable(self, batch_size: int, labels: Tensor | None) -> None:
        if batch_size == 1 and not self.has_users_loss:
            raise InputError(
                "Cox's loss compares the patients of a batch, and with a batch of one it is always 0. Raise "
                "train.batch_size, or remove it. To save memory, take the batch in parts with train.accumulation."
            )
        if labels is not None and not labels[:, 1].any():
            raise InputError("No training patient has had the event, so nothing can be learned. Check data.event.")
