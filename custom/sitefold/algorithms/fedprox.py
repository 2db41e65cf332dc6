"""FedProx (Li et al., 2020): FedAvg at the server, and at the sites a pull towards the global model."""

from sitefold.algorithms.base import Algorithm, ClientAlgorithm
from sitefold.algorithms.fedavg import FedAvg
from sitefold.tensors import Weights


class Proximal(ClientAlgorithm):
    def correction(self, sent: Weights, kept: Weights) -> tuple[float, Weights]:
        return self.settings.federation.mu, {}


ALGORITHM = Algorithm(lambda parameters, _: FedAvg(parameters), Proximal)
