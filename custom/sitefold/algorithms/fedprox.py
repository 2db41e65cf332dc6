"""FedProx (Li et al., 2020): FedAvg at the server, and at the sites a proximal term."""

from sitefold.algorithms.base import Algorithm, ClientAlgorithm
from sitefold.algorithms.fedavg import FedAvg
from sitefold.tensors import Weights


class Proximal(ClientAlgorithm):
    """Adds the gradient of `mu / 2 * |w - global|^2` to each step."""

    def correction(self, sent: Weights, kept: Weights) -> tuple[float, Weights]:
        return self.settings.federation.mu, {}


ALGORITHM = Algorithm(lambda parameters, _: FedAvg(parameters), Proximal)
