"""The DDP engine: DistributedDataParallel over several ranks, and the bare model on one."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sitefold.engines.base import Forward, Loss
from sitefold.engines.nested_backward import NestedBackward
from sitefold.engines.optimizers import Correction, FusedOptimizer
from sitefold.engines.precision import autocasting, runnable_precision
from sitefold.engines.weights import PlainWeights, saved, take_first_ranks
from sitefold.ranks import Ranks
from sitefold.settings.schema import BUILT_IN_MODELS, Settings
from sitefold.stalls import note_step
from sitefold.tensors import Weights, made_whole, to_weight


class DdpEngine(PlainWeights):
    def __init__(self, build: Callable[[], nn.Module], settings: Settings, ranks: Ranks) -> None:
        super().__init__(model := made_whole(build(), ranks.device), ranks)
        self._train = train = settings.train
        precision = runnable_precision(train.precision, ranks.device)
        self.precision: str = precision
        # Only models known to take it: a `view` in the user's own may need the usual layout.
        # So do Opacus's gradients of a convolution.
        known = settings.model.name in BUILT_IN_MODELS or settings.model.name.startswith(("torchvision:", "timm:"))
        if known and not settings.privacy:
            _make_convolutions_channels_last(model)
        self._trainable = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        self._optimizer = FusedOptimizer([_real(parameter) for parameter in self._trainable.values()], train)
        self._scaler = self._new_scaler()
        self._correction: Correction | None = None

        # A CUDA graph's replay overwrites its last gradients, which accumulation still needs.
        self._cuda_graphs = train.compile and ranks.device.type == "cuda" and train.accumulation == 1
        compiled = (
            torch.compile(model, mode="reduce-overhead" if self._cuda_graphs else None) if train.compile else model
        )
        self._forward = autocasting(compiled, precision, ranks.device)
        self._eager_forward = autocasting(model, precision, ranks.device)
        self._ddp = _distribute(model, self._forward) if ranks.count > 1 else None
        self._nested = NestedBackward(self._trainable)

    def step(self, parts: Sequence[Loss], lr: float) -> None:
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        for index, part in enumerate(parts):
            self._backward(part, last=index == len(parts) - 1)
            note_step()
        optimizer: Any = self._optimizer
        parameters = self._optimizer.parameters
        # Anew at each step, since a view would not follow a model that assigns to `.data`.
        parameters[:], gradients = _real_with_gradients(self._trainable.values())
        if self._scaler and (self._train.clip or self._correction):
            self._scaler.unscale_(optimizer)
        if self._train.clip:
            nn.utils.clip_grad_norm_(parameters, self._train.clip, foreach=True)
        if self._correction:
            for index, parameter in enumerate(parameters):
                self._correction.add(index, parameter, gradients[index])
        if self._scaler:
            self._scaler.step(optimizer, gradients, lr)
            self._scaler.update()
        else:
            optimizer.step(gradients, lr)
        for parameter in (*parameters, *self._trainable.values()):
            parameter.grad = None

    def _backward(self, part: Loss, last: bool) -> None:
        if not self._ddp:
            self._scaled(part(self._forward)).backward()
            return

        def loss_left_to_ddp(forward: Forward) -> Tensor:
            loss = self._scaled(part(forward) * self.ranks.count)  # DDP averages
            if not last or not (suspects := self._nested.suspects(loss)):
                return loss
            # DDP sends a gradient as soon as it gets one, and listens only once this call returns. It then finds
            # them whole. The collectives are the same either way, so each rank chooses for itself.
            with self._nested.watching(suspects):
                loss.backward()
            return loss.detach()

        with nullcontext() if last else self._ddp.no_sync():
            self._ddp(loss_left_to_ddp).backward()

    def _scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss) if self._scaler else loss

    def evaluating(self) -> AbstractContextManager[Forward]:
        return nullcontext(self._eager_forward)

    def correct_gradients(self, pull: float, offset: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        trainable = [(key, _real(parameter)) for key, parameter in self._trainable.items()]
        anchors = [parameter.detach().clone() for _, parameter in trainable] if pull else []
        offsets = [
            parameter.new_zeros(()) if key in exempt else torch.empty_like(parameter).copy_(offset[key])
            for key, parameter in trainable
            if offset
        ]
        pulled = [parameter.new_tensor(key not in exempt) for key, parameter in trainable if pull and exempt]
        self._correction = Correction(pull, anchors, offsets, pulled) if anchors or offsets else None

    def reset_optimizer(self) -> None:
        self._optimizer.reset()
        self._scaler = self._new_scaler()

    def state(self) -> Weights:
        state = self._buffer_state()
        if self.ranks.first:  # the other ranks hold the same
            state |= {key: to_weight(tensor) for key, tensor in self._optimizer_tensors().items()}
        if self._scaler:
            scaler = self._scaler.state_dict()
            state["loss_scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]])
        return state

    def load_state(self, state: Mapping[str, Tensor], buffers: bool) -> None:
        tensors = self._optimizer_tensors()
        if self.ranks.first:
            for key, tensor in tensors.items():
                tensor.copy_(saved(state, key, tensor.shape))
        take_first_ranks(tensors.values(), self.ranks)
        if self._scaler:
            scale, good_steps = saved(state, "loss_scale", [2]).tolist()
            restored = {"scale": scale, "_growth_tracker": int(good_steps)}
            self._scaler.load_state_dict(self._scaler.state_dict() | restored)
        if buffers:
            self._load_buffer_state(state)

    def optimizer_elements(self) -> dict[str, int]:
        count = sum(parameter.numel() for parameter in self._optimizer.parameters)
        return {"master": count} | {role: count * (role in self._optimizer.state) for role in ("momentum", "variance")}

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        return {
            f"{role}.{key}": tensor
            for role, tensors in self._optimizer.state.items()
            for key, tensor in zip(self._trainable, tensors, strict=True)
        }

    def _new_scaler(self) -> torch.amp.GradScaler | None:
        return torch.amp.GradScaler(self.ranks.device.type) if self.precision == "fp16" else None


def _real(parameter: Tensor) -> Tensor:
    """A complex parameter is stepped as its real pairs, as torch.optim does. The fused kernels take no other form."""
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter


def _real_with_gradients(parameters: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A parameter that the batch did not use gets zeros, as under ZeRO."""
    reals, gradients = [], []
    for parameter in parameters:
        real, gradient = _real(parameter), parameter.grad
        if gradient is None:
            real.grad = gradient = torch.zeros_like(real)
        elif real is not parameter:
            real.grad = gradient = torch.view_as_real(gradient.resolve_conj())
        reals.append(real)
        gradients.append(gradient)
    return reals, gradients


def _make_convolutions_channels_last(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Conv2d:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


class _ReachEveryParameter(torch.autograd.Function):
    """Joins a loss to all parameters and adds no gradient, so that DDP never waits for an unused one."""

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        context.no_gradients = (None,) * len(parameters)
        return loss.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *context.no_gradients


class _Objective(nn.Module):
    """What DDP wraps: one part's loss, however often that calls the model.

    It shows DDP no buffers, so they stay each rank's own until `read`, as under DeepSpeed.
    """

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.registered = nn.ParameterList(self.trainable)
        self._call_model = (forward,)  # in a tuple, lest a module be registered with its buffers

    def forward(self, part: Loss) -> Tensor:
        return _ReachEveryParameter.apply(part(*self._call_model), *self.trainable)


def _distribute(model: nn.Module, forward: Forward) -> DistributedDataParallel:
    objective = _Objective(model, forward)
    ddp = DistributedDataParallel(objective, init_sync=False, gradient_as_bucket_view=True)  # `load` syncs
    # DDP lays its buckets out anew after its first backward pass, which changes the order in which three or more
    # ranks' gradients are added. With that pass spent here, a relaunched trainer gives a long-lived one's bits.
    ddp(lambda _: sum(parameter.sum().real for parameter in objective.trainable)).backward()
    model.zero_grad()
    return ddp
