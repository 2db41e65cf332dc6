"""An optimizer at the server, which takes the mean delta as a negative gradient.

Adam and Yogi follow Algorithm 2 of Reddi et al., "Adaptive Federated Optimization" (2021), which has no bias
correction. Nesterov is the outer optimizer of Douillard et al., "DiLoCo" (2023). The equations are written out
because `torch.optim` imports `torch._dynamo`, which takes over a second.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sitefold.algorithms.fedavg import FedAvg
from sitefold.config.schema import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from sitefold.tensors import Weights

USUAL_LR = {"momentum": 1.0, "nesterov": 0.7, "adam": 0.01, "yogi": 0.01}


class FedOpt(FedAvg):
    """Steps the global model with momentum, Nesterov, Adam or Yogi, as `federation.server_optimizer` says."""

    keys = ("weighting", "server_optimizer", "server_lr", "server_momentum", "server_betas", "server_eps")

    def __init__(self, parameters: Sequence[str], settings: Settings) -> None:
        super().__init__(parameters, settings)
        self.federation = federation = settings.federation
        self.lr = federation.server_lr or USUAL_LR[federation.server_optimizer]
        self.moments: Weights = {}

    def step(self, key: str, weight: Tensor) -> Tensor:
        mean = super().step(key, weight)
        if key not in self.parameters:
            return mean  # momentum on a running variance could carry it below zero
        adaptive = self.federation.server_optimizer in ("adam", "yogi")
        return (self._adaptive_direction if adaptive else self._momentum_direction)(key, mean).mul_(self.lr)

    def _momentum_direction(self, key: str, mean: Tensor) -> Tensor:
        momentum = self.federation.server_momentum
        velocity = self._moment(f"first/{key}", mean, 0.0).mul_(momentum).add_(mean)
        if self.federation.server_optimizer == "nesterov":
            return mean.add_(velocity, alpha=momentum)
        return mean.copy_(velocity)

    def _adaptive_direction(self, key: str, mean: Tensor) -> Tensor:
        beta1, beta2 = self.federation.server_betas
        tau = self.federation.server_eps
        first = self._moment(f"first/{key}", mean, 0.0).mul_(beta1).add_(mean, alpha=1 - beta1)
        second = self._moment(f"second/{key}", mean, tau**2)
        squared = mean.square_()
        if self.federation.server_optimizer == "yogi":
            second.addcmul_(squared, (second - squared).sign_(), value=beta2 - 1)
        else:
            second.mul_(beta2).add_(squared, alpha=1 - beta2)
        return first / second.sqrt().add_(tau)

    def _moment(self, name: str, like: Tensor, start: float) -> Tensor:
        if name not in self.moments:
            self.moments[name] = like.clone().fill_(start)
        return self.moments[name]

    def state_dict(self) -> Weights:
        return dict(self.moments)

    def load_state_dict(self, state: Weights) -> None:
        self.moments = {name: moment.clone() for name, moment in state.items()}
