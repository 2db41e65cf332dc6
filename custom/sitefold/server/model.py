"""The global model as the server holds it, and how it is sent to the sites."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sitefold.algorithms.chain import DOWN, Chain
from sitefold.algorithms.compression import HASHES, Steps, hashes
from sitefold.algorithms.update_steps import check_tensors, norm
from sitefold.config.schema import FederationSettings
from sitefold.data.target_scale import in_own_unit
from sitefold.errors import BadUpdate, RunError
from sitefold.protocol.messages import DataSummary
from sitefold.tensors import Layout, Weights, model_hash


@dataclass(frozen=True)
class GlobalModel:
    layout: Layout
    weights: Weights  # the shared tensors
    base: Weights  # the fixed ones
    own: Weights  # those of `model.local`: at the server only their first values, and a script's not at all

    @classmethod
    def of(cls, layout: Layout, tensors: Mapping[str, Tensor]) -> "GlobalModel":
        weights, base = ({key: tensors[key] for key in keys} for keys in (layout.shared, layout.frozen))
        return cls(layout, weights, base, {key: tensors[key] for key in layout.own if key in tensors})

    @property
    def parameters(self) -> Weights:
        return {key: self.weights[key] for key in self.layout.parameters}

    def state_dict(self, with_own: bool = False) -> Weights:
        whole = self.weights | self.base | (self.own if with_own else {})
        whole |= {key: torch.view_as_complex(whole[key].contiguous()) for key in self.layout.complex if key in whole}
        return whole | {alias: whole[key] for alias, key in self.layout.aliases.items() if key in whole}

    def sha256(self, survey: DataSummary | None) -> str:
        """Of the model as it is saved."""
        return model_hash(in_own_unit(self.state_dict(), survey))

    def norm(self) -> float:
        return math.hypot(*map(norm, self.parameters.values()))

    def unfreezing(self, moved: Mapping[str, bool]) -> "GlobalModel":
        return self.of(self.layout.unfreezing(moved), self.weights | self.base | self.own)

    def advanced(self, weights: Weights, strategy: str, norms: Mapping[str, float]) -> "GlobalModel":
        """A user's strategy may be wrong, and finite updates may still overflow."""
        problem = f"The strategy {strategy} gave weights that cannot be kept"
        if weights.keys() != self.weights.keys():
            raise RunError(f"{problem}: the keys {sorted(weights.keys() ^ self.weights.keys())} are missing or new.")
        for key, old in self.weights.items():
            if (weights[key].shape, weights[key].dtype) != (old.shape, old.dtype):
                raise RunError(f"{problem}: {key} changed its shape or type.")
        new = replace(self, weights=weights)
        try:
            check_tensors(new.parameters, self.parameters)
        except BadUpdate as error:
            largest = max(norms, key=norms.__getitem__)
            raise RunError(f"{problem}: {error}. The largest update, {norms[largest]:.3g}, is {largest}'s.") from None
        return new


class Broadcast:
    """Sends the global model whole or, with `broadcast_compression`, as a step whose error is carried here."""

    def __init__(self, federation: FederationSettings) -> None:
        self._federation, self._compresses = federation, federation.broadcast_compression != "none"
        self.unsent: Weights = {}  # part of each checkpoint
        self.step: Weights = {}  # for the sites that answered the last round, until it has gone out

    def advance(self, before: GlobalModel, wanted: GlobalModel) -> GlobalModel:
        """The next global model: the one that the sites will hold, score and train from."""
        target = {key: one + self.unsent.pop(key) if key in self.unsent else one for key, one in wanted.weights.items()}
        if not self._compresses or wanted.layout != before.layout:  # as when a frozen tensor has begun to train
            return replace(wanted, weights=target)
        steps = Steps(self._federation, wanted.layout.parameters)
        step, self.unsent = steps.towards(before.weights, target)
        weights = steps.taken(before.weights, step)
        self.step = step | {HASHES: hashes(before.weights, weights)}
        return replace(wanted, weights=weights)

    def whole(self, model: GlobalModel) -> Weights:
        if self._compresses:
            return model.weights | {HASHES: hashes(model.weights)}
        return Chain(DOWN, self._federation, model.layout.parameters).encode(model.weights)[0]
