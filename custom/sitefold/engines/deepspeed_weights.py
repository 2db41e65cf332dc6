"""Weights in and out of a DeepSpeed engine. `load_state_dict` will not do: the next step undoes it from the masters."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import Tensor, nn

from sitefold.engines import deepspeed_internals as internals
from sitefold.engines.base import WeightAccess
from sitefold.engines.model_checks import EDITED_WHILE_EMPTY, RefuseStandIns
from sitefold.engines.optimizers import Correction, ScriptOptimizers
from sitefold.runtime.ranks import Ranks
from sitefold.tensors import to_weight

_EDIT_IS_LOST = (
    "under ZeRO stage 3 with NVMe offload, quantised weights or torch_autocast, where the next step would undo it. "
    "Take that out of the DeepSpeed configuration, or use stage 2."
)


class _EnginesOptimizer(ScriptOptimizers):
    def __init__(self, model: nn.Module, engine: Any) -> None:
        super().__init__(model, filter(None, [engine.basic_optimizer]))  # the one that steps the fp32 masters
        self._engine = engine

    def state(self, whole: bool) -> dict[str, Any]:
        return super().state(whole) | {"loss_scale": internals.loss_scale(self._engine) if whole else None}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        if state["loss_scale"]:
            internals.set_loss_scale(self._engine, state["loss_scale"])

    def _stepped(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        return internals.master_shards(self._engine)


class DeepSpeedWeights(WeightAccess):
    _shape = staticmethod(internals.full_shape)
    _shard = staticmethod(internals.own_shard)

    def __init__(self, model: nn.Module, ranks: Ranks, engine: Any) -> None:
        super().__init__(model, ranks)
        self.optimizers = _EnginesOptimizer(model, engine)
        self._correction_hook: Any = None
        self._engine = engine
        self._masters = internals.unsharded_masters(engine)
        self._sharded = internals.parameters_with_sharded_masters(engine)
        self._unrounded: dict[int, Tensor] = {}  # 16-bit parameters with no master, such as frozen ones, as loaded
        self._first_loss_scale = internals.loss_scale(engine)
        self._watch = ExitStack()
        if ranks.count > 1 and torch.distributed.get_backend() == "gloo":
            internals.reduce_scatter_from_copies()

    def follow_edits(self, watched: bool) -> None:
        """Let each step start from parameters as they were edited in place, and not from their stale masters.

        Stage 3 loses some edits. If `watched`, those are refused after steps 1, 2, 4 and so on.
        """
        if not (self._sharded or self._masters):
            return
        step, steps, is_stage_3 = self._engine.optimizer.step, 0, self._engine.zero_optimization_stage() == 3
        is_lost: Callable[[Any], bool] = internals.is_stand_in
        why = EDITED_WHILE_EMPTY
        if is_stage_3 and not internals.write_back_gathered_parameters(self._engine):
            is_lost, why = lambda _: True, _EDIT_IS_LOST

        def step_from_edits(*arguments: Any, **named: Any) -> Any:
            nonlocal steps
            self._take_edits()
            result, steps = step(*arguments, **named), steps + 1
            if watched and is_stage_3 and steps.bit_count() == 1:
                self._watch.enter_context(RefuseStandIns(self.model, is_lost, why))
            return result

        self._engine.optimizer.step = step_from_edits

    @torch.no_grad()
    def _take_edits(self) -> None:
        self._watch.close()
        for value, master in internals.values_and_masters(self._engine):
            value = value.to(master.device)
            torch.where(master.to(value.dtype) == value, master, value, out=master)

    def _find(self, keys: Iterable[str]) -> dict[str, Tensor]:
        self._take_edits()  # those since the last step, before anything is read
        return super()._find(keys)

    def reset_optimizer(self) -> None:
        super().reset_optimizer()
        internals.set_loss_scale(self._engine, self._first_loss_scale)

    @torch.no_grad()
    def correct_gradients(self, mu: float, control: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        if self._correction_hook:
            self._correction_hook.remove()
        if not mu and not control:
            return
        shards = internals.master_shards(self._engine)
        stepped = self._sharded | self._masters.keys() | set(map(id, shards))
        weights = [shard.clone() for shard in shards]
        corrected = {key: one for key, one in self.model.named_parameters() if id(one) in stepped and key not in exempt}

        def as_shards(value: Callable[[str], Tensor]) -> list[Tensor]:
            """Written through the masters, a value lands where DeepSpeed's sharding puts each weight."""
            for shard in shards:
                shard.zero_()
            for key, parameter in corrected.items():
                self._write_master(parameter, value(key))
            written = [shard.clone() for shard in shards]
            for shard, weight in zip(shards, weights, strict=True):
                shard.copy_(weight)
            return written

        controls = as_shards(control.__getitem__) if control else []
        masks = as_shards(lambda key: torch.ones(self._shape(corrected[key]))) if mu and exempt else []
        correction = Correction(mu, weights if mu else [], controls, masks)
        indices = {id(shard): index for index, shard in enumerate(shards)}

        def correct(optimizer: torch.optim.Optimizer, *_: Any) -> None:  # gradients are unscaled and clipped by now
            for group in optimizer.param_groups:
                for shard in group["params"]:
                    if shard.grad is not None:
                        correction.add(indices[id(shard)], shard, shard.grad)

        self._correction_hook = self.optimizers.inner[0].register_step_pre_hook(correct)

    def _write(self, tensor: Tensor, value: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(tensor, modifier_rank=0):
            tensor.copy_(value)
        if id(tensor) in self._sharded or id(tensor) in self._masters:
            self._write_master(tensor, value)
        elif isinstance(tensor, nn.Parameter) and tensor.dtype in (torch.float16, torch.bfloat16):
            self._unrounded[id(tensor)] = to_weight(value)

    def _write_master(self, parameter: Tensor, value: Tensor) -> None:
        """This rank's share of it, with no communication. At stage 0 in fp32 a parameter is its own master."""
        if id(parameter) not in self._sharded:
            self._masters.get(id(parameter), parameter).copy_(value)
        elif self._engine.zero_optimization_stage() < 3:
            utils.safe_set_full_fp32_param(parameter, value)
        else:  # the full form fails on the last rank when the size does not divide by the ranks
            size = utils.safe_get_local_fp32_param(parameter).numel()
            share = value.flatten()[self.ranks.rank * size : (self.ranks.rank + 1) * size]
            utils.safe_set_local_fp32_param(parameter, nn.functional.pad(share, (0, size - len(share))))

    def _read(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._sharded:
            return utils.safe_get_full_fp32_param(tensor)
        if id(tensor) in self._masters:
            return self._masters[id(tensor)]
        with deepspeed.zero.GatheredParameters(tensor):
            held = tensor.detach().clone()
        exact = self._unrounded.get(id(tensor))
        return exact if exact is not None and exact.to(held).equal(held) else held
