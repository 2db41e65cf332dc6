"""The model as a site holds it: which tensors come and go, and which stay."""

import torch

from sitefold.engines.base import WeightAccess
from sitefold.errors import InputError
from sitefold.messages import EXTRA
from sitefold.ranks import Ranks
from sitefold.settings.schema import FederationSettings
from sitefold.site.state import SiteState
from sitefold.tensors import Layout, Weights, difference
from sitefold.updates.chain import DOWN, Chain


class SiteModel:
    """Every method is collective."""

    def __init__(self, access: WeightAccess, ranks: Ranks, state: SiteState) -> None:
        self.access, self._ranks, self._state = access, ranks, state
        self.layout = Layout.of(access.model)
        self._like = {key: torch.empty(shape, device="meta") for key, shape in access.shapes().items()}
        self.received: Weights = {}  # on rank 0
        self._has_base = False

    def load(self, tensors: Weights, federation: FederationSettings) -> None:
        """It empties `tensors`, so that no other rank goes on holding them."""
        base = {key: tensors.pop(key) for key in self.layout.frozen if key in tensors}
        wire = {key: tensor for key, tensor in tensors.items() if not key.startswith(EXTRA)}
        tensors.clear()
        like = {key: self._like[key] for key in self.layout.shared}
        weights = {**Chain(DOWN, federation, self.layout.parameters).decode(wire, like), **base}
        if base:
            self._state.keep_base(base)
        elif self.layout.frozen and not self._has_base:
            weights |= self._ranks.share(self._state.base())
        self._has_base = True
        for key in dict.fromkeys([*self.layout.shared, *weights]):
            if key not in weights or key not in self._like or weights[key].shape != self._like[key].shape:
                raise InputError(f"This site's model differs from the federation's at {key}. All must build the same.")
        self.access.load(weights)
        self.received = {key: weights[key] for key in self.layout.shared} if self._ranks.first else {}

    def take_change(self) -> Weights:
        """On rank 0, the shared tensors less those received."""
        trained = self.access.read(self.layout.shared)
        return {key: difference(trained.pop(key), self.received.pop(key)) for key in list(self.received)}
