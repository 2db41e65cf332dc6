"""Taking optimizer steps on a plan's batches, so that the gradient is the same however many ranks share one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import tee

import torch
from torch import Tensor, nn

from sitefold.data.base import Request, Samples
from sitefold.engines.base import Engine, Forward, Loss
from sitefold.ranks import Ranks
from sitefold.seeds import derive_seed
from sitefold.site.plan import Plan
from sitefold.tasks.base import Task
from sitefold.tensors import Batch, frozen_modules


@dataclass
class Stepper:
    engine: Engine
    task: Task
    samples: Samples
    plan: Plan
    ranks: Ranks
    augment: bool

    def run(self, steps: range) -> Iterator[tuple[int, int, Tensor]]:
        """After each step: its number, the site's samples in it, and this rank's summed loss, still on the device."""
        self.engine.model.train()
        for module in frozen_modules(self.engine.model):
            module.eval()
        device = self.ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        for_loader, for_steps = tee(
            (batch, seed, self.plan.parts(batch, self.ranks.rank)) for batch, seed in self.plan.batches(steps)
        )
        # A rank with no sample in a short batch runs a filler of weight 0, since the others wait for its gradient.
        requests = (
            Request(part if len(part) else batch[:1], seed if self.augment else None)
            for batch, seed, parts in for_loader
            for part in parts
        )
        loaded = self.samples.batches(requests, device)
        for step, (batch, _, parts) in zip(steps, for_steps, strict=True):
            sums: list[Tensor] = []
            losses = [self._loss(next(loaded), len(part) > 0, len(batch), sums) for part in parts]
            generator.manual_seed(derive_seed(self.plan.seed, "dropout", step, self.ranks.rank))
            self.engine.step(losses, self.plan.lr(step))
            yield step, len(batch), sum(sums[1:], sums[0])

    def _loss(self, batch: Batch, counts: bool, site_samples: int, sums: list[Tensor]) -> Loss:
        def loss(forward: Forward) -> Tensor:
            if len(batch) > 1:
                total = self.task.run(forward, batch)[0].sum
            else:
                with _lone_sample(self.engine.model, filler=not counts):
                    total = self.task.run(forward, batch)[0].sum * counts
            sums.append(total.detach())
            return total / site_samples

        return loss


@contextmanager
def _lone_sample(model: nn.Module, filler: bool) -> Iterator[None]:
    """A norm layer uses its running statistics on a filler, and where one value a channel would make it raise."""
    norms = [module for module in model.modules() if module.training and getattr(module, "track_running_stats", False)]

    def choose_mode(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training = not filler and inputs[0].numel() > inputs[0].shape[1]

    hooks = [norm.register_forward_pre_hook(choose_mode) for norm in norms]
    try:
        yield
    finally:
        for norm, hook in zip(norms, hooks, strict=True):
            hook.remove()
            norm.training = True
