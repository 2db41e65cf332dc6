"""SCAFFOLD (Karimireddy et al., 2020, option II), with sites weighted as in the mean of their updates.

A control variate that is absent is zero: the server's before the first round, and a site's before its first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sitefold.algorithms.base import Algorithm
from sitefold.config.declarations import Refusals
from sitefold.config.schema import Settings

if TYPE_CHECKING:
    from sitefold.tensors import Weights


class Scaffold(Algorithm):
    """Corrects each site's drift with control variates: the server's c, and the site's own c_i.

    The server keeps the weighted sum of all c_i, so c stays their mean when a new site appears.
    """

    extras = "The change in SCAFFOLD's control variates, which follows from that."
    needs_sgd, keeps = True, "control/"

    def __init__(self, parameters: Sequence[str], settings: Settings) -> None:
        super().__init__(parameters, settings)
        self.control_sum: Weights = {}
        self.site_weights: dict[str, float] = {}  # the weight that each site has in the sum, fixed at its first update

    def refusals(self, settings: Settings) -> Refusals:
        return {
            "cannot be compressed: its control variates are as large as the model and must arrive exactly, so little "
            'would be saved. Use compression = "none"': settings.federation.compression != "none",
            "cannot be capped: a bad site would still steer every other through its control variate. "
            "Remove federation.max_update_norm": settings.federation.max_update_norm,
        }

    def finish(self, weights: Weights) -> Weights:
        if not self.control_sum:
            self.control_sum = {key: weights[key].new_zeros(weights[key].shape) for key in self.parameters}
        for update in self.updates:
            weight = self.site_weights.setdefault(update.site, update.weight)
            for key, total in self.control_sum.items():
                total.add_(update.extra[key], alpha=weight)
        return super().finish(weights)

    def broadcast(self) -> Weights:
        weight = sum(self.site_weights.values())
        return {key: total / weight for key, total in self.control_sum.items()}

    def state_dict(self) -> Weights:
        import torch

        from sitefold.tensors import with_prefix

        weights = {site: torch.tensor(weight, dtype=torch.float64) for site, weight in self.site_weights.items()}
        return with_prefix("sum/", self.control_sum) | with_prefix("samples/", weights)  # as stored runs name them

    def load_state_dict(self, state: Weights) -> None:
        from sitefold.tensors import under_prefix

        self.control_sum = {key: total.clone() for key, total in under_prefix("sum/", state).items()}
        self.site_weights = {site: weight.item() for site, weight in under_prefix("samples/", state).items()}

    def correction(self, sent: Weights, kept: Weights) -> tuple[float, Weights]:
        self._server, self._own = sent, kept
        return 0.0, {key: control - kept.get(key, 0) for key, control in sent.items()}

    def after_training(self, delta: Weights, lrs: Sequence[float]) -> tuple[Weights, Weights]:
        reach = _gradient_reach(lrs, self.settings.train.momentum)
        change = {
            # With no movement there is nothing to learn the gradient from, so c_i stays.
            key: -moved / reach - self._server.get(key, 0) if reach else moved.new_zeros(moved.shape)
            for key, moved in delta.items()
        }
        return change, {key: moved + self._own.get(key, 0) for key, moved in change.items()}


def _gradient_reach(lrs: Sequence[float], momentum: float) -> float:
    """How far SGD moves on a constant gradient of 1, from a fresh momentum buffer.

    The paper divides by steps * lr. With momentum 0.9, that would make the control variates ten times too large.
    """
    reach = velocity = 0.0
    for lr in lrs:
        velocity = momentum * velocity + 1
        reach += lr * velocity
    return reach
