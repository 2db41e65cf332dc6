"""The DDP engine: DistributedDataParallel over several ranks, and the bare model on one."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sitefold.config.declarations import batches_vary_in_shape
from sitefold.config.schema import BUILT_IN_MODELS, Settings
from sitefold.engines.base import Engine, Forward, Loss, LossModule
from sitefold.engines.model_checks import NestedBackward
from sitefold.engines.optimizers import FusedOptimizer, GradientCorrection
from sitefold.engines.precision import autocasting, runnable_precision
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.stalls import note_step
from sitefold.tensors import Weights, made_whole


class DdpEngine(Engine):
    """Trains a whole fp32 copy of the model on each rank, under autocast."""

    def __init__(self, model: nn.Module, settings: Settings, ranks: Ranks) -> None:
        super().__init__(made_whole(model, ranks.device), ranks)
        self._train = train = settings.train
        self.precision = precision = runnable_precision(train.precision, ranks.device)
        # A `view` in the user's own model may need the usual memory layout, and so do Opacus's gradients.
        known = settings.model.name in BUILT_IN_MODELS or settings.model.name.startswith(("torchvision:", "timm:"))
        if known and not settings.privacy:
            for module in model.modules():
                if type(module) is nn.Conv2d:
                    module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        self._trainable = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        self._optimizer = FusedOptimizer([_real(parameter) for parameter in self._trainable.values()], train)
        self._shards = self._optimizer.parameters
        self.reset_optimizer()
        self._correction: GradientCorrection | None = None

        # A CUDA graph is for one shape, and its replay overwrites its last gradients, which accumulation still needs.
        varying = batches_vary_in_shape(settings)
        self._cuda_graphs = train.compile and ranks.device.type == "cuda" and train.accumulation == 1 and not varying
        mode = "reduce-overhead" if self._cuda_graphs else None
        compiled = torch.compile(model, mode=mode, dynamic=varying or None) if train.compile else model
        self._forward = autocasting(compiled, precision, ranks.device)
        self._eager_forward = autocasting(model, precision, ranks.device)
        self._nested = NestedBackward(self._trainable)
        if ranks.count > 1:
            self._wrap_in_ddp()

    def _wrap_in_ddp(self) -> None:
        # DDP is shown no buffers, so they stay each rank's own until `read`, as under DeepSpeed.
        module = LossModule(nn.ParameterList(self._trainable.values()), self._forward)
        self._ddp = DistributedDataParallel(module, init_sync=False, gradient_as_bucket_view=True)  # `load` syncs
        # DDP lays its buckets out anew after its first backward pass, which changes the order in which three or more
        # ranks' gradients are added. With that pass spent here, a relaunched trainer gives a long-lived one's bits.
        self._ddp_backward(lambda _: cast(Tensor, sum(one.sum().real for one in self._trainable.values())))
        self.model.zero_grad()

    def step(self, parts: Sequence[Loss], lr: float) -> None:
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        for index, part in enumerate(parts):
            self._backward(part, last=index == len(parts) - 1)
            note_step()
        self._gather_gradients()
        optimizer: Any = self._optimizer
        if self._train.clip or self._correction:
            self._scaler.unscale_(optimizer)
        if self._train.clip:
            nn.utils.clip_grad_norm_(self._shards, self._train.clip, foreach=True)
        if self._correction:
            for index, shard in enumerate(self._shards):
                self._correction.add(index, shard)
        self._scaler.step(optimizer, lr)
        self._scaler.update()
        for parameter in (*self._shards, *self._trainable.values()):
            parameter.grad = None

    def _backward(self, part: Loss, last: bool) -> None:
        if self.ranks.count == 1:
            self._scaler.scale(part(self._forward)).backward()
            return

        def scaled_loss(forward: Forward) -> Tensor:
            loss = self._scaler.scale(part(forward) * self.ranks.count)  # DDP averages
            if not last or not (suspects := self._nested.suspects(loss)):
                return loss
            # DDP would send a gradient before a nested pass has completed it, but listens only once this call returns.
            # The collectives are the same either way, so each rank chooses for itself.
            with self._nested.watching(suspects):
                loss.backward()
            return loss.detach()

        with nullcontext() if last else self._ddp.no_sync():
            self._ddp_backward(scaled_loss)

    def _ddp_backward(self, loss: Loss) -> None:
        self._ddp(lambda forward: _ReachEveryParameter.apply(loss(forward), *self._trainable.values())).backward()

    def _gather_gradients(self) -> None:
        """Give each of the optimizer's tensors its gradient: zeros if the batch did not use it, as under ZeRO."""
        self._shards[:] = map(_real, self._trainable.values())  # an old view would miss an assignment to `.data`
        for parameter, real in zip(self._trainable.values(), self._shards, strict=True):
            if parameter.grad is None:
                real.grad = torch.zeros_like(real)
            elif real is not parameter:
                real.grad = torch.view_as_real(parameter.grad.resolve_conj())

    def evaluating(self) -> AbstractContextManager[Forward]:
        return nullcontext(self._eager_forward)

    def correct_gradients(self, mu: float, control: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        tensors = {key: _real(parameter).detach() for key, parameter in self._trainable.items()}
        self._correction = GradientCorrection.of(tensors, mu, control, exempt)

    def reset_optimizer(self) -> None:
        self._optimizer.reset()
        self._scaler = torch.amp.GradScaler(self.ranks.device.type, enabled=self.precision == "fp16")

    def _counters(self) -> Weights:
        scaler = self._scaler.state_dict()  # empty unless it is enabled
        return {"loss_scale": torch.tensor([scaler["scale"], scaler["_growth_tracker"]])} if scaler else {}

    def _set_counters(self, counters: dict[str, Any]) -> None:
        if counters:
            scale, steps = counters["loss_scale"]
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(steps)})

    def _moments(self) -> dict[str, Tensor]:
        return self._optimizer.named_state(self._trainable)


def _real(parameter: Tensor) -> Tensor:
    """A complex parameter is stepped as its real pairs, as torch.optim does. The fused kernels take no other form."""
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter


class _ReachEveryParameter(torch.autograd.Function):
    """Joins a loss to all parameters and adds no gradient, so that DDP never waits for an unused one."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        context.no_gradients = (None,) * len(parameters)
        return loss.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *context.no_gradients
