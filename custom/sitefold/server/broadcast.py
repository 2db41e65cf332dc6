"""How the global model goes out: whole, or as a compressed step with its error carried here."""

from dataclasses import replace

from sitefold.server.model import GlobalModel
from sitefold.settings.schema import FederationSettings
from sitefold.tensors import Weights
from sitefold.updates.broadcast import HASHES, Steps, hashes
from sitefold.updates.chain import DOWN, Chain


class Broadcast:
    def __init__(self, federation: FederationSettings) -> None:
        self._federation = federation
        self.unsent: Weights = {}  # part of each checkpoint
        self.step: Weights = {}  # for the sites that answered the last round, until it has gone out

    def advance(self, before: GlobalModel, wanted: GlobalModel) -> GlobalModel:
        """The next global model: the one that the sites will hold, score and train from."""
        return wanted

    def whole(self, model: GlobalModel) -> Weights:
        return Chain(DOWN, self._federation, model.layout.parameters).encode(model.weights)[0]


class CompressedBroadcast(Broadcast):
    def advance(self, before: GlobalModel, wanted: GlobalModel) -> GlobalModel:
        target = {key: one + self.unsent.pop(key) if key in self.unsent else one for key, one in wanted.weights.items()}
        if wanted.layout != before.layout:  # a frozen tensor has begun to train
            return replace(wanted, weights=target)
        steps = Steps(self._federation, wanted.layout.parameters)
        step, self.unsent = steps.towards(before.weights, target)
        weights = steps.taken(before.weights, step)
        self.step = step | {HASHES: hashes(before.weights, weights)}
        return replace(wanted, weights=weights)

    def whole(self, model: GlobalModel) -> Weights:
        return model.weights | {HASHES: hashes(model.weights)}


def broadcast_for(federation: FederationSettings) -> Broadcast:
    return (Broadcast if federation.broadcast_compression == "none" else CompressedBroadcast)(federation)
