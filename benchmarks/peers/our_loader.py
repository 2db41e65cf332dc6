"""Sitefold's loader inside a peer, to show how much of the difference is the loader's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from peers.plan import Plan
from sitefold.config.schema import Data
from sitefold.data.base import Request, Samples
from sitefold.data.source import open_source


class OurLoader:
    def __init__(self, plan: Plan, site: int, rank: int, ranks: int, device: torch.device) -> None:
        source = open_source(Data(**plan.settings["data"]), plan.settings["seed"])
        self._share = source.site_data(source.summary(), site, plan.sites)
        self._plan, self._site, self._rank, self._ranks, self._device = plan, site, rank, ranks, device
        self.samples = len(self._share.train)

    def train(self, epoch: int) -> Iterable[tuple[Tensor, Tensor]]:
        seed = epoch * self._plan.sites + self._site
        order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(seed))
        order = torch.cat([order, order[: -self.samples % self._ranks]])  # all ranks must take as many steps
        return self._batches(self._share.train, order, self._plan.train["batch_size"] // self._ranks, seed)

    def test(self) -> Iterable[tuple[Tensor, Tensor]]:
        return self._batches(self._share.test, torch.arange(len(self._share.test)), 256, None)

    def _batches(self, samples: Samples, order: Tensor, size: int, seed: int | None) -> Iterable[tuple[Tensor, Tensor]]:
        requests = (Request(part, seed) for part in order[self._rank :: self._ranks].split(size))
        return ((batch.inputs[0], batch.labels) for batch in samples.batches(requests, self._device))
