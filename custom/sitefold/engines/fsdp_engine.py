"""The FSDP2 engine: `fully_shard` divides the parameters, gradients and optimizer state among a site's ranks."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only  # nothing public maps over every kind of output that FSDP2 looks into

from sitefold.config.schema import Settings
from sitefold.engines.base import Engine, Forward, Loss, LossModule
from sitefold.engines.fsdp_weights import FsdpWeights, local_shard, share_of
from sitefold.engines.model_checks import RefusePlaceholders, same_layers_on_all_ranks
from sitefold.engines.optimizers import FusedOptimizer, GradientCorrection
from sitefold.engines.precision import DTYPES, runnable_precision, with_16_bit_weights
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.stalls import note_step
from sitefold.tensors import made_whole

_SMALLEST_LAYER = 100_000  # parameters; fewer are not worth collectives of their own
_FEWEST_LAYERS = 8  # a module with more than one such share of the model is split into its children
_PASSES_TO_WATCH = 8  # comparing the ranks at each layer costs a collective for each
_MISUSED = (
    "outside its layer's forward, where FSDP2 leaves only a shard of it. Use it inside that layer, or set "
    'train.engine = "ddp", or "deepspeed" with a zero_stage below 3.'
)


class FsdpEngine(FsdpWeights, Engine):
    """Trains fp32 shards, and gathers each layer, in the run's precision, only while it runs."""

    _optimizer_is_sharded = True

    def __init__(self, model: nn.Module, settings: Settings, ranks: Ranks) -> None:
        _check_shardable(model)
        self._train = settings.train
        self.precision = precision = runnable_precision(settings.train.precision, ranks.device)
        self._root: Any = LossModule(model, with_16_bit_weights(model, precision, ranks.device))
        self._layers = dict(_layers(model, "model", _uses(model)))
        replaced = list(model.named_parameters())
        for name, module in (*self._layers.items(), ("model", self._root)):
            sharded: dict[str, Tensor] = {}
            module.register_forward_hook(partial(self._after_forward, name, sharded))  # before FSDP2's frees the layer
            sharded |= _shard(module, DTYPES[precision], ranks)
        super().__init__(model, ranks)
        self._not_for_use = [*replaced, *model.named_parameters()]  # the model may still hold a list of the first
        self._trainable = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        self._optimizer = FusedOptimizer(list(map(local_shard, self._trainable.values())), settings.train)
        self._shards = self._optimizer.parameters
        self._correction: GradientCorrection | None = None
        self._passes: Counter[bool] = Counter()  # with and without gradients

    def step(self, parts: Sequence[Loss], lr: float) -> None:
        for part in parts:
            (self._run(part) * self.ranks.count).backward()  # FSDP2 averages
            self._check_all_reduced()
            note_step()
        self._shards[:] = map(local_shard, self._trainable.values())  # the first forward pass may have moved them
        for parameter, shard in zip(self._trainable.values(), self._shards, strict=True):
            shard.grad = torch.zeros_like(shard) if parameter.grad is None else local_shard(parameter.grad)
        if self._train.clip:
            own_norm = nn.utils.get_total_norm([shard.grad for shard in self._shards if shard.grad is not None])
            nn.utils.clip_grads_with_norm_(self._shards, self._train.clip, self.ranks.sum(own_norm.square()).sqrt())
        if self._correction:
            for index, shard in enumerate(self._shards):
                self._correction.add(index, shard)
        self._optimizer.step(lr)
        for tensor in (*self._shards, *self._trainable.values()):
            tensor.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[Forward]:
        try:
            yield lambda *inputs, **named: self._run(lambda forward: forward(*inputs, **named))
        finally:
            self._reshard()

    def _run(self, loss: Loss) -> Any:
        """One forward pass. Looking for misused shards slows every operation, so only passes 1, 2, 4, 8, ... do."""
        self._passes[torch.is_grad_enabled()] += 1
        number = self._passes[torch.is_grad_enabled()]
        with ExitStack() as checks:
            if self._layers and self.ranks.count > 1:
                checks.enter_context(same_layers_on_all_ranks(self._layers, self.ranks, number <= _PASSES_TO_WATCH))
            if number.bit_count() == 1:
                checks.enter_context(RefusePlaceholders(self._not_for_use, lambda _: True, use_error=_MISUSED))
            return self._root(loss)

    def _after_forward(self, name: str, sharded: Mapping[str, Tensor], layer: nn.Module, _: Any, outputs: Any) -> Any:
        """Keep what a layer has changed in its gathered parameters, and join its outputs to all of them."""
        trainable = []
        for key, parameter in sharded.items():
            gathered = layer.get_parameter(key)
            shard, now = local_shard(parameter), share_of(gathered.detach(), parameter)
            torch.where(shard.to(now.dtype) == now, shard, now, out=shard)
            parameter.requires_grad_(gathered.requires_grad)
            if gathered.requires_grad:
                trainable.append(gathered)
                self._gathered[gathered] = name

        def joined(output: Tensor) -> Tensor:
            return _ZeroGradients.apply(output, *trainable) if output.requires_grad else output

        return tree_map_only(Tensor, joined, outputs) if torch.is_grad_enabled() else outputs

    def correct_gradients(self, mu: float, control: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        shards = {key: local_shard(parameter) for key, parameter in self._trainable.items()}
        shares = {key: share_of(control[key], self._trainable[key]) for key in shards if control and key not in exempt}
        self._correction = GradientCorrection.of(shards, mu, shares, exempt)

    def reset_optimizer(self) -> None:
        self._optimizer.reset()

    def _reshard(self) -> None:
        self._root.reshard()
        super()._reshard()

    def _moments(self) -> dict[str, Tensor]:
        return self._optimizer.named_state(self._trainable)


def _check_shardable(model: nn.Module) -> None:
    for key, parameter in model.named_parameters():
        if parameter.is_complex() or not parameter.dim():
            raise InputError(
                f"The model's {key} is complex or a scalar, which FSDP2 cannot shard. Make it real and of at least "
                'one dimension, as torch.ones(1) is, or set train.engine = "ddp".'
            )


def _uses(module: nn.Module) -> Counter[Tensor]:
    """Under how many names a module has each of its parameters."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _layers(parent: nn.Module, prefix: str, all_uses: Counter[Tensor]) -> Iterator[tuple[str, nn.Module]]:
    """The modules that are gathered one at a time. Small and tied ones stay gathered for the whole of a pass."""
    largest = sum(map(torch.numel, all_uses)) / _FEWEST_LAYERS
    for name, module in parent.named_children():
        uses = _uses(module)
        size = sum(map(torch.numel, uses))
        # Attention uses its child's weights without calling it.
        can_split = list(module.children()) and not isinstance(module, nn.MultiheadAttention)
        if type(module).forward is nn.Module.forward or (can_split and size > largest):
            yield from _layers(module, f"{prefix}.{name}", all_uses)
        elif size >= _SMALLEST_LAYER and all(count == all_uses[parameter] for parameter, count in uses.items()):
            yield f"{prefix}.{name}", module


def _shard(module: nn.Module, dtype: torch.dtype, ranks: Ranks) -> dict[str, Tensor]:
    """Shard, and return, the parameters of a module that are still whole. Only they are whole on the device."""
    whole = {key: parameter for key, parameter in module.named_parameters() if not isinstance(parameter, DTensor)}
    for parameter in made_whole(nn.ParameterList(whole.values()), ranks.device).parameters():
        parameter.data = parameter.data.contiguous()
    mesh = DeviceMesh.from_group(cast(Any, torch.distributed.group.WORLD), ranks.device.type)
    fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False))
    for parameter in whole.values():
        parameter.data = parameter.new_empty(0)
    return {key: module.get_parameter(key) for key in whole}


class _ZeroGradients(torch.autograd.Function):
    """Gives every parameter of a layer a gradient: FSDP2 would mix them up if ranks had used different ones.

    Its output is a copy, since FSDP2 loses its hook on a view that the next layer edits in place.
    """

    @staticmethod
    def forward(context: Any, output: Tensor, *parameters: Tensor) -> Tensor:
        context.zeros = [parameter.new_zeros(()).expand(parameter.shape) for parameter in parameters]
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients[0], *context.zeros
