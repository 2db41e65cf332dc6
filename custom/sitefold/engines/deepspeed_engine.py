"""The DeepSpeed engine: ZeRO stages 0 to 3."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam
from torch import Tensor, nn

from sitefold.engines import deepspeed_internals as internals
from sitefold.engines.base import Forward, Loss
from sitefold.engines.deepspeed_setup import initialize, local_rank_of
from sitefold.engines.deepspeed_weights import DeepSpeedWeights
from sitefold.engines.lockstep import same_layers_on_all_ranks
from sitefold.engines.nested_backward import NestedBackward
from sitefold.engines.optimizers import moment_names
from sitefold.engines.precision import runnable_precision, with_16_bit_weights
from sitefold.engines.stand_ins import StandInWatch
from sitefold.engines.weights import saved, take_first_ranks
from sitefold.errors import InputError
from sitefold.ranks import Ranks
from sitefold.settings.schema import Settings
from sitefold.stalls import note_step
from sitefold.tensors import Weights, to_weight

_STEPS_TO_WATCH = 3  # watching costs a collective for each layer


class _Caller(nn.Module):
    """What DeepSpeed wraps. It switches off an autocast begun outside its engine, so ours begins in here."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model = model
        self._call_model = (forward,)  # in a tuple, lest the model be registered twice

    def forward(self, use: Callable[[Forward], Any]) -> Any:
        return use(*self._call_model)


class DeepSpeedEngine(DeepSpeedWeights):
    def __init__(self, build: Callable[[], nn.Module], settings: Settings, ranks: Ranks) -> None:
        if settings.train.compile:
            raise InputError('train.compile works only with train.engine = "ddp". Turn it off for this site.')
        precision = runnable_precision(settings.train.precision, ranks.device)
        model = build()
        _refuse_complex(model, settings.deepspeed.zero_stage)
        caller = _Caller(model, with_16_bit_weights(model, precision, ranks.device))
        super().__init__(model, ranks, initialize(caller, settings, precision, ranks))
        self.precision: str = precision
        self._train = settings.train
        self._stage = settings.deepspeed.zero_stage
        self._trainable = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        self._optimizer: torch.optim.Optimizer = self._engine.basic_optimizer
        self._steps_to_watch = _STEPS_TO_WATCH if self._stage == 3 else 0
        self._nested = NestedBackward(self._trainable) if internals.reduces_during_backward(self._engine) else None
        self._stand_ins = StandInWatch(model, self._engine) if self._stage == 3 else None
        self._create_optimizer_state()
        if not settings.model.name.startswith(("hf:", "timm:", "torchvision:")):  # these edit nothing, and are large
            self.follow_edits(watched=False)

    def _create_optimizer_state(self) -> None:
        """Before the first step, so that a new, a reset and a restored optimizer all run the same kernels."""
        for shard in self._shards:
            state = {name: torch.zeros_like(shard) for name in moment_names(self._train).values()}
            self._optimizer.state[shard] = state
            if self._train.optimizer != "sgd":
                self._set_step(shard, 0)

    def _set_step(self, shard: Tensor, step: float) -> None:
        fused = isinstance(self._optimizer, FusedAdam)
        self._optimizer.state[shard]["step"] = int(step) if fused else torch.tensor(float(step), device=shard.device)

    def step(self, parts: Sequence[Loss], lr: float) -> None:
        if len(parts) != self._train.accumulation:
            raise ValueError(f"A step takes {self._train.accumulation} parts, and got {len(parts)}")
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if self._stage == 1 and self.ranks.count > 1:
            # Stage 1 reduces only the gradients that a rank has, and ranks may have used different parameters.
            for parameter in self._trainable.values():
                parameter.grad = torch.zeros_like(parameter)
        stand_ins = self._stand_ins.step() if self._stand_ins else nullcontext()
        for part in parts:
            lockstep = same_layers_on_all_ranks(self.model, self.ranks, at_each_layer=self._steps_to_watch > 0)
            with lockstep if self._stage > 1 and self.ranks.count > 1 else nullcontext(), stand_ins:
                loss = self._run(part)
            with self._nested.one_gradient_each(loss) if self._nested else nullcontext():
                self._engine.backward(loss * self.ranks.count, scale_wrt_gas=False)  # DeepSpeed averages
            self._engine.step()
            note_step()
        self._steps_to_watch = max(0, self._steps_to_watch - 1)

    def _run(self, use: Callable[[Forward], Any]) -> Any:
        with local_rank_of(self.ranks.device):  # stage 3 reads it again whenever it records the order of the layers
            return self._engine(use)

    def evaluating(self) -> AbstractContextManager[Forward]:
        def call(*inputs: Any, **named: Any) -> Any:
            return self._run(lambda forward: forward(*inputs, **named))

        return self._stand_ins.evaluation(call) if self._stand_ins else nullcontext(call)

    def state(self) -> Weights:
        state = self._buffer_state()
        if self._stage > 0 or self.ranks.first:  # at stage 0 the other ranks hold the same
            state |= {key: to_weight(tensor) for key, tensor in self._moments().items()}
        if self._train.optimizer != "sgd":
            state["step"] = torch.tensor(internals.adam_steps(self._optimizer, self._shards))
        if loss_scale := internals.loss_scale(self._engine):
            state["loss_scale"] = torch.tensor(loss_scale, dtype=torch.float32)
        return state

    def load_state(self, state: Mapping[str, Tensor], buffers: bool) -> None:
        moments = self._moments()
        if self._stage > 0 or self.ranks.first:
            for key, tensor in moments.items():
                tensor.copy_(saved(state, key, tensor.shape))
        if self._stage == 0:
            take_first_ranks(moments.values(), self.ranks)
        if self._train.optimizer != "sgd":
            for shard in self._shards:
                self._set_step(shard, saved(state, "step", []).item())
        if loss_scale := internals.loss_scale(self._engine):
            internals.set_loss_scale(self._engine, saved(state, "loss_scale", [len(loss_scale)]).tolist())
        if buffers:
            self._load_buffer_state(state)

    def optimizer_elements(self) -> dict[str, int]:
        counts = {"master": sum(shard.numel() for shard in self._shards), "momentum": 0, "variance": 0}
        for role, name in moment_names(self._train).items():
            counts[role] = sum(state[name].numel() for state in self._optimizer.state.values())
        return counts

    def _moments(self) -> dict[str, Tensor]:
        """Named by stage, since shards of equal size hold different weights at different stages."""
        return {
            f"{role}.zero{self._stage}.{index}": self._optimizer.state[shard][name]
            for role, name in moment_names(self._train).items()
            for index, shard in enumerate(self._shards)
        }


def _refuse_complex(model: nn.Module, stage: int) -> None:
    for key, parameter in model.named_parameters():
        if parameter.is_complex() and (parameter.requires_grad or stage == 3):
            raise InputError(
                f"The model's {key} is complex, and DeepSpeed's master weights and shards are real. Set train.engine = "
                '"ddp", or store it as real pairs of shape (..., 2) and call torch.view_as_complex in forward.'
            )
