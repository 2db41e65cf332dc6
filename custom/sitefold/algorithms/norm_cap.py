"""A cap on the L2 norm of each update, around any strategy (Sun et al., 2019)."""

import math
import statistics
from dataclasses import replace

import torch
from torch import Tensor

from sitefold.algorithms.update_steps import CheckedUpdate, UpdateStep
from sitefold.lazy import LazyTensors
from sitefold.tensors import Weights


class NormCap(UpdateStep):
    """Scales an update down until its parameters' norm is at most the limit.

    Float buffers shrink by the same factor, and have a cap of their own. Honest BatchNorm statistics can move much
    further than the parameters do, so that cap is the limit or the middle site's norm, whichever is larger.
    Integer buffers, such as step counters, are left alone.
    """

    def review(self, updates: list[CheckedUpdate], weights: Weights) -> list[CheckedUpdate]:
        limit, trainable, capped = self.federation.max_update_norm or math.inf, set(self.parameters), []
        buffers = [key for key, weight in weights.items() if key not in trainable and weight.is_floating_point()]
        buffer_norms = [update.norm(buffers) for update in updates]
        buffer_limit = max(limit, statistics.median_low(buffer_norms)) if len(updates) > 1 else limit
        for update, buffer_norm in zip(updates, buffer_norms, strict=True):
            scale = limit / max(limit, update.norm(self.parameters))
            buffer_scale = min(scale, buffer_limit / max(buffer_limit, buffer_norm))
            scales = dict.fromkeys(self.parameters, scale) | dict.fromkeys(buffers, buffer_scale)
            capped.append(_scaled(update, scales, weights))
        return capped


def _scaled(update: CheckedUpdate, scales: dict[str, float], weights: Weights) -> CheckedUpdate:
    def read(key: str) -> Tensor:
        delta = update.delta[key]
        if (scale := scales.get(key, 1.0)) < 1:
            root = math.sqrt(scale)  # the scale itself may be too small for fp32
            delta = (delta * root).mul_(root)
        if key.endswith("running_var"):
            # Even a small step can take a variance below zero, and then every output is NaN.
            delta = torch.maximum(delta, -weights[key])
        return delta

    norms = {key: norm * scales.get(key, 1.0) for key, norm in update.norms.items()}
    return replace(update, delta=LazyTensors(update.delta, read), norms=norms)
