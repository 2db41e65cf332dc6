"""Federated averaging (McMahan et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sitefold.algorithms.base import Algorithm, Strategy, advance, step_type
from sitefold.tensors import Update, Weights


class FedAvg(Strategy):
    """Adds the weighted mean of the updates, a key at a time: the server holds only two models and a few tensors."""

    def __init__(self, parameters: Sequence[str]) -> None:
        super().__init__(parameters)
        self.updates: list[Update] = []

    def add(self, update: Update) -> None:
        self.updates.append(update)

    def finish(self, weights: Weights) -> Weights:
        if not self.updates:
            raise ValueError("a round needs at least one update")
        advanced = {key: advance(weight, self.step(key, weight)) for key, weight in weights.items()}
        self.updates = []
        return advanced

    def step(self, key: str, weight: Tensor) -> Tensor:
        """How far one tensor moves: the weighted mean of the sites' deltas."""
        total = sum(update.weight for update in self.updates)
        mean = torch.zeros_like(weight, dtype=step_type(weight))
        for update in self.updates:
            mean.add_(update.delta[key], alpha=update.weight / total)
        return mean


ALGORITHM = Algorithm(lambda parameters, _: FedAvg(parameters))
