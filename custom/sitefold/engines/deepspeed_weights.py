"""Weights in and out of a DeepSpeed engine. `load_state_dict` will not do: the next step undoes it from the masters."""

from typing import Any

import deepspeed
import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_local_fp32_param,
    safe_set_full_fp32_param,
    safe_set_local_fp32_param,
)
from torch import Tensor, nn

from sitefold.engines import deepspeed_internals as internals
from sitefold.engines.weights import PlainWeights
from sitefold.ranks import Ranks
from sitefold.tensors import to_weight


class DeepSpeedWeights(PlainWeights):
    def __init__(self, model: nn.Module, ranks: Ranks, engine: Any) -> None:
        super().__init__(model, ranks, internals.inner_optimizer(engine))
        self._engine = engine
        self._masters = internals.unsharded_masters(engine)
        self._sharded = internals.parameters_with_sharded_masters(engine)
        self._unrounded: dict[int, Tensor] = {}  # 16-bit parameters with no master, such as frozen ones, as loaded
        self._first_loss_scale = internals.loss_scale(engine)

    def reset_optimizer(self) -> None:
        super().reset_optimizer()
        internals.set_loss_scale(self._engine, self._first_loss_scale)

    def _shape(self, tensor: Tensor) -> torch.Size:
        return internals.full_shape(tensor)

    def _shard(self, tensor: Tensor) -> Tensor:
        return internals.own_shard(tensor)

    def _write_parameter(self, parameter: nn.Parameter, value: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            parameter.copy_(value)
        if id(parameter) in self._sharded or id(parameter) in self._masters:
            self._write_master(parameter, value)
        elif parameter.dtype in (torch.float16, torch.bfloat16):
            self._unrounded[id(parameter)] = to_weight(value)

    def _write_master(self, parameter: nn.Parameter, value: Tensor) -> None:
        """This rank's share of it, with no communication. At stage 0 in fp32 a parameter is its own master."""
        if id(parameter) not in self._sharded:
            self._masters.get(id(parameter), parameter).copy_(value)
        elif self._engine.zero_optimization_stage() < 3:
            safe_set_full_fp32_param(parameter, value)
        else:  # the full form fails on the last rank when the size does not divide by the ranks
            size = safe_get_local_fp32_param(parameter).numel()
            share = value.flatten()[self.ranks.rank * size : (self.ranks.rank + 1) * size]
            safe_set_local_fp32_param(parameter, nn.functional.pad(share, (0, size - len(share))))

    def _read_parameter(self, parameter: nn.Parameter) -> Tensor:
        if id(parameter) in self._sharded:
            return safe_get_full_fp32_param(parameter)
        if id(parameter) in self._masters:
            return self._masters[id(parameter)]
        with deepspeed.zero.GatheredParameters(parameter):
            held = parameter.detach().clone()
        exact = self._unrounded.get(id(parameter))
        return exact if exact is not None and exact.to(held).equal(held) else held
