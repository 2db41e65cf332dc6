"""Each sample's own gradient, from Opacus, and their sum after clipping."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from torch import Tensor, nn

from sitefold.errors import InputError
from sitefold.tasks.base import Task
from sitefold.tensors import Batch, frozen_modules

warnings.filterwarnings("ignore", "Full backward hook is firing")  # for every model's first layer, and harmless


class PerSampleGradients:
    """It calls the plain model, and stops short of the parameters' `grad`: so neither DDP nor ZeRO sees the pass."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        self.model, self._task = model, task
        self.parameters = {key: one for key, one in model.named_parameters() if one.requires_grad}
        self._is_plain_sum = task.weighs_samples and not task.has_users_loss
        for module in model.modules():
            if getattr(module, "inplace", False):  # it would overwrite what a hook still needs
                module.__dict__["inplace"] = False
            if isinstance(module, nn.Conv2d):  # Opacus cuts patches by strides, which channels-last would falsify
                module.register_forward_pre_hook(self._in_plain_order)
        try:
            self._hooks = GradSampleModule(model, loss_reduction="sum", strict=False)
        except Exception as error:  # for a layer that it has no rule for, it tries functorch, which fails in many ways
            raise unsupported(error) from None
        self._hooks.disable_hooks()

    def _in_plain_order(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return tuple(one.contiguous() for one in inputs) if self._hooks.hooks_enabled else None

    def weighing_by(self, task: Task) -> None:
        """The copy of the task that has the classes' weights."""
        self._task = task

    def of(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """For each parameter: a row for each sample, and what autograd finds for their sum."""
        self.model.train()
        for module in frozen_modules(self.model):
            module.eval()
        batch = Batch({name: tensor.contiguous() for name, tensor in batch.tensors.items()}, batch.by_name)
        parameters: list[Any] = list(self.parameters.values())
        self._hooks.enable_hooks()
        try:
            whole = torch.autograd.grad(self._loss(batch), parameters, materialize_grads=True)
            rows = [
                one.new_zeros(len(batch), *one.shape) if one.grad_sample is None else one.grad_sample
                for one in parameters
            ]
        finally:
            self._hooks.disable_hooks()
            for parameter in parameters:
                parameter.grad_sample = None
        for key, found in zip(self.parameters, rows, strict=True):
            if not isinstance(found, Tensor) or len(found) != len(batch):
                raise unsupported(f"the layer of {key} does not get one row for each sample")
        return rows, list(whole)

    def _loss(self, batch: Batch) -> Tensor:
        """The sum of the samples' own losses. A user's loss is shown one sample at a time, so it cannot couple them."""
        outputs = None if self._is_plain_sum else self._task.outputs(self.model, batch)
        if outputs is None:
            return self._task.run(self.model, batch)[0].sum
        if not isinstance(outputs, Tensor) or len(outputs) != len(batch):
            raise InputError("With [privacy] the model must return one tensor, with a row for each sample.")
        losses = (
            self._task.run(_giving(one), row)[0] for one, row in zip(outputs.split(1), batch.split(1), strict=True)
        )
        return torch.stack([loss.sum / torch.as_tensor(loss.weight).clamp(min=1e-30) for loss in losses]).sum()


def _giving(outputs: Tensor) -> Callable[..., Tensor]:
    return lambda *_, **__: outputs


def unsupported(cause: object) -> InputError:
    return InputError(
        f"[privacy] cannot take each sample's own gradient in this model: {' '.join(str(cause).split())[:200]}. Hold "
        "that layer still with model.freeze or [lora], or use layers that Opacus knows, with the batch first."
    )


def clipped_sum(rows: list[Tensor], clip: float, owners: Tensor | None = None) -> list[Tensor]:
    """`owners` number each row's patient from 0: a patient's rows are then added up first, and clipped as one."""
    if owners is not None:
        count, owners = int(owners.max()) + 1, owners.to(rows[0].device)
        rows = [one.new_zeros(count, *one.shape[1:]).index_add_(0, owners, one) for one in rows]
    norms = torch.stack([one.reshape(len(one), -1).norm(dim=1) for one in rows]).norm(dim=0)
    factors = (clip / (norms + 1e-6)).clamp(max=1)
    if not norms.isfinite().all():  # such a sample would show through any noise
        rows, factors = [one.nan_to_num(0, 0, 0) for one in rows], factors.where(norms.isfinite(), 0)
    return [torch.tensordot(factors, one, 1) for one in rows]
