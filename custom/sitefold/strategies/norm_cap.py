"""A cap on the L2 norm of each update, around any strategy (Sun et al., 2019)."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from sitefold.strategies.base import Strategy
from sitefold.strategies.lazy import LazyTensors
from sitefold.tensors import Update, Weights

CHUNK = 2**20


class NormCap(Strategy):
    """Scales an update down until its parameters' norm is at most `limit`.

    Float buffers shrink by the same factor, and have a cap of their own. Honest BatchNorm statistics can move much
    further than the parameters do, so that cap is `limit` or the middle site's norm, whichever is larger.
    Integer buffers, such as step counters, are left alone.
    """

    def __init__(self, inner: Strategy, parameters: Iterable[str], limit: float) -> None:
        super().__init__(list(parameters))
        self.inner = inner
        self.limit = limit
        self.updates: list[Update] = []

    def add(self, update: Update) -> None:
        self.updates.append(update)

    def finish(self, weights: Weights) -> Weights:
        updates, self.updates = self.updates, []
        trainable = set(self.parameters)
        buffers = [key for key, weight in weights.items() if key not in trainable and weight.is_floating_point()]
        buffer_norms = [norm(update.delta[key] for key in buffers) for update in updates]
        buffer_limit = max(self.limit, statistics.median_low(buffer_norms)) if len(updates) > 1 else self.limit
        for update, buffer_norm in zip(updates, buffer_norms, strict=True):
            scale = self.limit / max(self.limit, norm(update.delta[key] for key in self.parameters))
            buffer_scale = min(scale, buffer_limit / max(buffer_limit, buffer_norm))
            scales = dict.fromkeys(self.parameters, scale) | dict.fromkeys(buffers, buffer_scale)
            self.inner.add(_scaled(update, scales, weights))
        return self.inner.finish(weights)

    def broadcast(self) -> Weights:
        return self.inner.broadcast()

    def state_dict(self) -> Weights:
        return self.inner.state_dict()

    def load_state_dict(self, state: Weights) -> None:
        self.inner.load_state_dict(state)


def norm(tensors: Iterable[Tensor]) -> float:
    """The L2 norm over all tensors, in fp64: the square of an fp32 value overflows from 2e19."""
    chunks = (chunk for tensor in tensors for chunk in tensor.reshape(-1).split(CHUNK))
    return math.hypot(*(float(torch.linalg.vector_norm(chunk, dtype=torch.float64)) for chunk in chunks))


def _scaled(update: Update, scales: dict[str, float], weights: Weights) -> Update:
    def read(key: str) -> Tensor:
        delta = update.delta[key]
        if (scale := scales.get(key, 1.0)) < 1:
            root = math.sqrt(scale)  # the scale itself may be too small for fp32
            delta = (delta * root).mul_(root)
        if key.endswith("running_var"):
            # Even a small step can take a variance below zero, and then every output is NaN.
            delta = torch.maximum(delta, -weights[key])
        return delta

    return replace(update, delta=LazyTensors(update.delta, read))
