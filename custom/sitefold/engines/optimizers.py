"""The optimizers of `[train]`, and the correction that FedProx and SCAFFOLD add to their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from sitefold.settings.schema import Train

_ZERO_AT_FIRST = {"step", "momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


def moment_names(train: Train) -> dict[str, str]:
    """The optimizer's tensors of a parameter's size: their role, and torch's name for them."""
    if train.optimizer == "sgd":
        return {"momentum": "momentum_buffer"} if train.momentum else {}
    return {"momentum": "exp_avg", "variance": "exp_avg_sq"}


class FusedOptimizer:
    """SGD, Adam or AdamW through torch's fused functional forms.

    Measured against `torch.optim`, in CPU time: 1.5 s less to start a rank (no torch._dynamo), and 33 us less a step.
    The state starts as zeros and stays in place, so a new, a reset and a restored optimizer all run the same kernels.
    """

    # GradScaler then sets these two for a step, and does not wait for the device to learn of an overflow.
    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, parameters: Sequence[Tensor], train: Train) -> None:
        self.parameters = list(parameters)
        self.param_groups = [{"params": self.parameters}]
        self.state = {role: [torch.zeros_like(p) for p in parameters] for role in moment_names(train)}
        if train.optimizer != "sgd":
            self.state["step"] = [torch.zeros((), device=p.device) for p in parameters]
        self._train = train

    def reset(self) -> None:
        for tensors in self.state.values():
            for tensor in tensors:
                tensor.zero_()

    @torch.no_grad()
    def step(self, gradients: list[Tensor], lr: float) -> None:
        train = self._train
        shared: dict = {
            "lr": lr,
            "weight_decay": train.weight_decay,
            "maximize": False,
            "foreach": False,
            "fused": True,
            "grad_scale": getattr(self, "grad_scale", None),
            "found_inf": getattr(self, "found_inf", None),
        }
        if train.optimizer == "sgd":
            momenta: list = self.state.get("momentum") or [None] * len(gradients)
            sgd(self.parameters, gradients, momenta, momentum=train.momentum, dampening=0.0, nesterov=False, **shared)
            return
        adam(
            self.parameters,
            gradients,
            self.state["momentum"],
            self.state["variance"],
            [],
            self.state["step"],
            beta1=train.betas[0],
            beta2=train.betas[1],
            eps=train.eps,
            amsgrad=False,
            decoupled_weight_decay=train.optimizer == "adamw",
            **shared,
        )


def reset_torch_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Zero the state in place where zeros are what it starts from: DeepSpeed keeps views of those tensors."""
    if isinstance(optimizer, torch.optim.Adagrad):  # older torch makes this state only in the constructor
        for state in optimizer.state.values():
            start = optimizer.defaults["initial_accumulator_value"]
            state["sum"].fill_(complex(start, start) if state["sum"].is_complex() else start)
            state["step"].zero_()
        return
    dampened = any(group.get("dampening") for group in optimizer.param_groups)  # the first step is not dampened
    if dampened or any(state.keys() - _ZERO_AT_FIRST for state in optimizer.state.values()):
        optimizer.state.clear()
    for state in optimizer.state.values():
        for name, value in state.items():
            if isinstance(value, Tensor):
                value.zero_()
            elif value is not None:
                state[name] = 0


@dataclass(frozen=True)
class Correction:
    """`pull * (w - anchor) + offset`, for tensors laid out as the optimizer's parameters are."""

    pull: float
    anchors: list[Tensor]  # empty without a pull
    offsets: list[Tensor]  # may be empty
    pulled: list[Tensor]  # 1 where the pull applies and else 0; empty if it does everywhere

    @torch.no_grad()
    def add(self, index: int, parameter: Tensor, gradient: Tensor) -> None:
        if self.anchors:
            drift = parameter - self.anchors[index]
            gradient.add_(drift.mul_(self.pulled[index]) if self.pulled else drift, alpha=self.pull)
        if self.offsets:
            gradient.add_(self.offsets[index])
