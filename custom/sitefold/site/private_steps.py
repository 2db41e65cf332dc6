"""The steps of DP-SGD (Abadi et al., 2016): Poisson sampling, clipping, and noise once for the whole site."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import tee

import numpy as np
import torch
from torch import Tensor

from sitefold.data.base import Request, SiteData
from sitefold.engines.base import Engine, Loss
from sitefold.privacy.per_sample import PerSampleGradients, clipped_sum
from sitefold.privacy.randomness import Keystream, new_key
from sitefold.ranks import Ranks
from sitefold.site.plan import Plan
from sitefold.tasks.base import WeightedSum

Part = tuple[Tensor, Tensor | None]  # samples, and with groups each one's patient, numbered from 0


@dataclass
class PrivateStepper:
    engine: Engine
    gradients: PerSampleGradients
    data: SiteData
    plan: Plan
    ranks: Ranks
    augment: bool
    rate: float
    noise: float  # its deviation, in units of `clip`
    clip: float

    def run(self, steps: range) -> Iterator[tuple[int, int, WeightedSum]]:
        """As `Stepper.run`, but it tells neither the samples drawn nor their loss. Each call has new secrets."""
        drawing, own = Keystream(self.ranks.broadcast(new_key())), Keystream(new_key())
        for_loader, for_steps = tee(self._draw(drawing) for _ in steps)
        # Augmentation and dropout go by a sample's place, which the other samples decide. So they are secret too.
        seeds = Keystream(new_key())
        requests = (Request(rows, seeds.seed() if self.augment else None) for parts in for_loader for rows, _ in parts)
        loaded, parameters = self.data.train.batches(requests, self.ranks.device), self.gradients.parameters.values()
        for step, parts in zip(steps, for_steps, strict=True):
            torch.manual_seed(own.seed())
            sums = [torch.zeros_like(parameter) for parameter in parameters]
            for _, owners in parts:
                torch._foreach_add_(sums, clipped_sum(self.gradients.of(next(loaded))[0], self.clip, owners))
            if self.ranks.first:
                sums = [(one + self._noise(own, one.shape).to(one.device)).float() for one in sums]
            torch._foreach_div_(sums, self.rate * self.plan.samples)  # the expected batch: the drawn one is a secret
            self.engine.step(self._as_losses(sums), self.plan.lr(step))
            yield step, 0, WeightedSum(torch.zeros(()), 0)

    @cached_property
    def _patients(self) -> Tensor | None:
        groups = self.data.groups
        return None if groups is None else torch.from_numpy(np.unique(groups, return_inverse=True)[1])

    def _noise(self, stream: Keystream, shape: torch.Size) -> Tensor:
        return stream.normal(shape) * (self.noise * self.clip)

    def _draw(self, stream: Keystream) -> list[Part]:
        """This rank's parts of a batch, without the empty ones. A patient's samples lie in one."""
        units = self._patients
        count = self.plan.samples if units is None else int(units.max()) + 1
        chosen = (stream.uniform(count) < self.rate).nonzero().flatten()
        parts = filter(len, self.plan.parts(chosen, self.ranks.rank))
        if units is None:
            return [(part, None) for part in parts]
        members = (torch.isin(units, part).nonzero().flatten() for part in parts)
        return [(rows, units[rows].unique(return_inverse=True)[1]) for rows in members]

    def _as_losses(self, gradients: list[Tensor]) -> list[Loss]:
        """Ones whose gradients add up to these. So any engine reduces, shards and steps them as it would any other."""
        pairs = list(zip(self.gradients.parameters.values(), gradients, strict=True))

        def loss(share: int) -> Loss:
            return lambda _: torch.stack([(parameter * gradient).sum() for parameter, gradient in pairs]).sum() * share

        return [loss(0)] * (self.plan.train.accumulation - 1) + [loss(1)]
