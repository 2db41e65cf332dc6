"""SCAFFOLD (Karimireddy et al., 2020, option II), with sites weighted as in the mean of their updates.

A control variate that is absent is zero: the server's before the first round, and a site's before its first.
"""

from collections.abc import Sequence

import torch

from sitefold.algorithms.base import Algorithm, ClientAlgorithm
from sitefold.algorithms.fedavg import FedAvg
from sitefold.tensors import Weights, under_prefix, with_prefix


class Scaffold(FedAvg):
    """SCAFFOLD at the server. It keeps the weighted sum of all c_i, so c stays their mean when a new site appears."""

    def __init__(self, parameters: Sequence[str]) -> None:
        super().__init__(parameters)
        self.control_sum: Weights = {}
        self.site_weights: dict[str, float] = {}  # the weight that each site has in the sum, fixed at its first update

    def finish(self, weights: Weights) -> Weights:
        if not self.control_sum:
            self.control_sum = {key: torch.zeros_like(weights[key]) for key in self.parameters}
        for update in self.updates:
            weight = self.site_weights.setdefault(update.site, update.weight)
            for key, total in self.control_sum.items():
                total.add_(update.extra[key], alpha=weight)
        return super().finish(weights)

    def broadcast(self) -> Weights:
        weight = sum(self.site_weights.values())
        return {key: total / weight for key, total in self.control_sum.items()}

    def state_dict(self) -> Weights:
        weights = {site: torch.tensor(weight, dtype=torch.float64) for site, weight in self.site_weights.items()}
        return with_prefix("sum/", self.control_sum) | with_prefix("samples/", weights)  # as stored runs name them

    def load_state_dict(self, state: Weights) -> None:
        self.control_sum = {key: total.clone() for key, total in under_prefix("sum/", state).items()}
        self.site_weights = {site: weight.item() for site, weight in under_prefix("samples/", state).items()}


class SiteControl(ClientAlgorithm):
    """SCAFFOLD at a site: it is sent c, and keeps the c_i of its last accepted update."""

    keeps = "control/"

    def correction(self, sent: Weights, kept: Weights) -> tuple[float, Weights]:
        self._server, self._own = sent, kept
        return 0.0, {key: control - kept.get(key, 0) for key, control in sent.items()}

    def finish(self, delta: Weights, lrs: Sequence[float]) -> tuple[Weights, Weights]:
        reach = gradient_reach(lrs, self.settings.train.momentum)
        change = {
            # With no movement there is nothing to learn the gradient from, so c_i stays.
            key: -moved / reach - self._server.get(key, 0) if reach else torch.zeros_like(moved)
            for key, moved in delta.items()
        }
        return change, {key: moved + self._own.get(key, 0) for key, moved in change.items()}


def gradient_reach(lrs: Sequence[float], momentum: float) -> float:
    """How far SGD moves on a constant gradient of 1, from a fresh momentum buffer.

    The paper divides by steps * lr. With momentum 0.9, that would make the control variates ten times too large.
    """
    reach = velocity = 0.0
    for lr in lrs:
        velocity = momentum * velocity + 1
        reach += lr * velocity
    return reach


ALGORITHM = Algorithm(lambda parameters, _: Scaffold(parameters), SiteControl, sends_extras=True)
