"""SCAFFOLD (Karimireddy et al., 2020, option II), with sites weighted by their samples.

A control variate that is absent is zero: the server's before the first round, and a site's before its first.
"""

from collections.abc import Mapping, Sequence

import torch

from sitefold.strategies.fedavg import FedAvg
from sitefold.tensors import Weights


class Scaffold(FedAvg):
    """The server's half. It keeps the weighted sum of all c_i, so c stays their mean when a new site appears."""

    def __init__(self, parameters: Sequence[str], site_samples: Mapping[str, int]) -> None:
        super().__init__(parameters)
        self.site_samples = site_samples
        self.control_sum: Weights = {}
        self.counted_samples: dict[str, int] = {}  # the weight that each site has in the sum, fixed at its first update

    def finish(self, weights: Weights) -> Weights:
        if not self.control_sum:
            self.control_sum = {key: torch.zeros_like(weights[key]) for key in self.parameters}
        for update in self.updates:
            samples = self.counted_samples.setdefault(update.site, self.site_samples[update.site])
            for key, total in self.control_sum.items():
                total.add_(update.extra[key], alpha=samples)
        return super().finish(weights)

    def broadcast(self) -> Weights:
        samples = sum({**self.site_samples, **self.counted_samples}.values())
        return {key: total / samples for key, total in self.control_sum.items()}

    def state_dict(self) -> Weights:
        sums = {f"sum/{key}": total for key, total in self.control_sum.items()}
        return sums | {f"samples/{site}": torch.tensor(samples) for site, samples in self.counted_samples.items()}

    def load_state_dict(self, state: Weights) -> None:
        self.control_sum, self.counted_samples = {}, {}
        for name, tensor in state.items():
            kind, _, key = name.partition("/")
            if kind == "sum":
                self.control_sum[key] = tensor.clone()
            else:
                self.counted_samples[key] = int(tensor)


class SiteControl:
    """A site's half, for one round: `server` is c, and `own` is the c_i of its last accepted update."""

    def __init__(self, server: Weights, own: Weights | None) -> None:
        self.server = server
        self.own = own or {}

    def offset(self) -> Weights:
        """c - c_i, to add to each gradient before momentum. Empty in the first round."""
        return {key: control - self.own.get(key, 0) for key, control in self.server.items()}

    def finish(self, delta: Weights, lrs: Sequence[float], momentum: float) -> tuple[Weights, Weights]:
        """The new c_i and its change, from the parameters' deltas and the learning rate of each step taken."""
        reach = gradient_reach(lrs, momentum)
        change = {
            # With no movement there is nothing to learn the gradient from, so c_i stays.
            key: -delta[key] / reach - self.server.get(key, 0) if reach else torch.zeros_like(delta[key])
            for key in self.server or delta
        }
        return {key: moved + self.own.get(key, 0) for key, moved in change.items()}, change


def gradient_reach(lrs: Sequence[float], momentum: float) -> float:
    """How far SGD moves on a constant gradient of 1, from a fresh momentum buffer.

    The paper divides by steps * lr. With momentum 0.9, that would make the control variates ten times too large.
    """
    reach = velocity = 0.0
    for lr in lrs:
        velocity = momentum * velocity + 1
        reach += lr * velocity
    return reach
