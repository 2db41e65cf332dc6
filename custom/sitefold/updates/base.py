"""A step that changes what travels."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from sitefold.settings.schema import FederationSettings
from sitefold.tensors import Weights
from sitefold.updates.validate import CheckedUpdate


class UpdateStep:
    """Each method leaves things as they are, until a step overrides it."""

    keeps: str | None = None  # the prefix of what the sender stores between rounds

    def __init__(self, federation: FederationSettings, parameters: Sequence[str]) -> None:
        self.federation, self.parameters = federation, parameters

    def resume(self, kept: Weights, received: Weights) -> Weights:
        """At a site, before it trains: the tensors that should start from other values than those `received`."""
        return {}

    def encode(self, tensors: Weights) -> tuple[Weights, Weights]:
        """At the sender: what to send, and what to keep."""
        return tensors, {}

    def decode(self, wire: Mapping[str, Tensor], like: Weights) -> Mapping[str, Tensor]:
        """At the receiver: the inverse. It trusts no size but those of `like`, and raises BadUpdate."""
        return wire

    def review(self, updates: list[CheckedUpdate], weights: Weights) -> list[CheckedUpdate]:
        """At the server, once the round's updates are all in."""
        return updates
