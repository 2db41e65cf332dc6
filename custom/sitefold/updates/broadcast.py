"""The global model's way down as a compressed step from the one before. Both ends take that step by this code."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sitefold.errors import StateError
from sitefold.settings.schema import FederationSettings
from sitefold.tensors import Weights, model_hash
from sitefold.updates.compression import Compression

HASHES = ".hashes"  # a row for the model that a step starts from, if it is one, and a last for the model meant


def hashes(*models: Weights) -> Tensor:
    return torch.tensor([list(bytes.fromhex(model_hash(model))) for model in models], dtype=torch.uint8)


class Steps:
    def __init__(self, federation: FederationSettings, parameters: Sequence[str]) -> None:
        down = {"compression": federation.broadcast_compression, "topk_fraction": federation.broadcast_fraction}
        self._codec, self._parameters = Compression(federation.model_copy(update=down), parameters), set(parameters)

    def towards(self, held: Weights, wanted: Weights) -> tuple[Weights, Weights]:
        """The step, and what it leaves out. Buffers go as their values."""
        return self._codec.encode(
            {key: one - held[key] if key in self._parameters else one for key, one in wanted.items()}
        )

    def taken(self, held: Weights, step: Mapping[str, Tensor]) -> Weights:
        found = self._codec.decode(step, held)
        return {key: held[key] + found[key] if key in self._parameters else found[key] for key in held}

    def received(self, wire: Weights, held: Weights) -> Weights:
        """At a site, which may be sent the whole model, or a step that it has already taken."""
        *start, end = wire.pop(HASHES)
        if start:
            if (own := hashes(held)[0]).equal(end):
                return held
            if not own.equal(start[0]):
                raise StateError(
                    "This site has lost the last global model. Its next round, or --resume, brings it whole."
                )
        model = self.taken(held, wire) if start else wire
        if not hashes(model)[0].equal(end):
            raise StateError(
                "The global model has another hash here than at the server. A filter on the tasks' data cannot go "
                "with federation.broadcast_compression: remove one of them."
            )
        return model
