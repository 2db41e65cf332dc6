"""The steps that tensors pass on their way, in this order, undone in reverse at the other end."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from sitefold.algorithms.compression import Compression
from sitefold.algorithms.norm_cap import NormCap
from sitefold.algorithms.update_steps import CheckedUpdate, UpdateStep
from sitefold.config.schema import FederationSettings
from sitefold.tensors import Weights, with_prefix

Steps = dict[type[UpdateStep], Callable[[FederationSettings], object]]  # each, and whether a job wants it

UP: Steps = {
    NormCap: lambda federation: federation.max_update_norm,
    Compression: lambda federation: federation.compression != "none",
}
DOWN: Steps = {}


class Chain:
    def __init__(self, way: Steps, federation: FederationSettings, parameters: Sequence[str]) -> None:
        self.steps = [step(federation, parameters) for step, wanted in way.items() if wanted(federation)]

    def resume(self, kept: Callable[[str], Weights], received: Weights) -> Weights:
        starts = (step.resume(kept(step.keeps), received) for step in self.steps if step.keeps)
        return {key: tensor for start in starts for key, tensor in start.items()}

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        keep: Weights = {}
        for step in self.steps:
            tensors, kept = step.encode(tensors)
            keep |= with_prefix(step.keeps or "", kept)
        return tensors, keep

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        for step in reversed(self.steps):
            wire = step.decode(wire, like)
        return wire

    def review(self, updates: list[CheckedUpdate], weights: Weights) -> list[CheckedUpdate]:
        for step in reversed(self.steps):
            updates = step.review(updates, weights)
        return updates
