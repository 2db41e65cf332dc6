"""Optimizer steps on a plan's batches, with the same gradient however many ranks share one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import TypeVar

import torch
from torch import Tensor, nn

from sitefold.data.base import Request, Samples, Sequences
from sitefold.engines.base import Engine, Forward, Loss
from sitefold.runtime.ranks import Ranks
from sitefold.seeds import derive_seed
from sitefold.tasks.base import Task, WeightedSum, required_tensor
from sitefold.tensors import Batch, frozen_modules
from sitefold.training.plan import Plan

T = TypeVar("T")
Measure = Callable[[Forward], WeightedSum]


@dataclass
class Stepper:
    engine: Engine
    task: Task
    samples: Samples
    plan: Plan
    ranks: Ranks
    augment: bool

    def run(self, steps: range) -> Iterator[tuple[int, int, WeightedSum]]:
        """After each step: its number, the site's samples in it, and this rank's share of the loss, on the device."""
        self.engine.model.train()
        for module in frozen_modules(self.engine.model):
            module.eval()
        device = self.ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        lengths = self.samples.lengths if isinstance(self.samples, Sequences) else None
        for_loader, for_steps = tee(
            (batch, seed, self.plan.parts(batch, self.ranks.rank, lengths)) for batch, seed in self.plan.batches(steps)
        )
        # A rank with no sample in a short batch runs a filler of weight 0, since the others wait for its gradient.
        requests = (
            Request(part if len(part) else batch[:1], seed if self.augment else None)
            for batch, seed, parts in for_loader
            for part in parts
        )
        loaded = self.samples.batches(requests, device)
        for step, (batch, _, parts) in zip(steps, for_steps, strict=True):
            own = [(next(loaded), len(part) > 0) for part in parts]
            generator.manual_seed(seed := derive_seed(self.plan.seed, "dropout", step, self.ranks.rank))
            measures, weight = self._objective(own, len(batch))
            generator.manual_seed(seed)  # a rehearsal has drawn what the step will
            shares: list[WeightedSum] = []
            with ExitStack() as until_backward:
                losses = [
                    self._loss(measure, len(part), counts, weight, shares, until_backward)
                    for measure, (part, counts) in zip(measures, own, strict=True)
                ]
                self.engine.step(losses, self.plan.lr(step))
            yield step, len(batch), WeightedSum(*(sum(side[1:], side[0]) for side in zip(*shares, strict=True)))

    def _objective(self, parts: list[tuple[Batch, bool]], samples: int) -> tuple[list[Measure], Tensor | int | None]:
        """How each part's loss is taken, and what their sum over all ranks is divided by."""
        if self.task.couples_samples and self.ranks.count * len(parts) > 1:
            return share_coupled_loss(
                self.task, parts, self._rehearse(parts, partial(scores_of, self.task)), self.ranks
            )
        measures: list[Measure] = [partial(self._plain_loss, batch=part) for part, _ in parts]
        return measures, samples if self.task.weighs_samples else self._site_weight(parts)

    def _plain_loss(self, forward: Forward, batch: Batch) -> WeightedSum:
        return self.task.run(forward, batch)[0]

    @torch.no_grad()
    def _site_weight(self, parts: list[tuple[Batch, bool]]) -> Tensor | None:
        """What the site's whole loss is divided by. None where each rank's only forward pass will tell in time."""
        weights = [weight for part, _ in parts if (weight := self.task.weight_from_labels(part)) is not None]
        if not weights:
            if len(parts) == 1:
                return None
            weights = [torch.as_tensor(loss.weight) for loss in self._rehearse(parts, self._plain_loss)]
        return self.ranks.sum(sum(weight * counts for weight, (_, counts) in zip(weights, parts, strict=True)))

    @torch.no_grad()
    def _rehearse(self, parts: list[tuple[Batch, bool]], run: Callable[[Forward, Batch], T]) -> list[T]:
        """A forward pass of each part, in train mode, that leaves the buffers as they were."""
        model, results = self.engine.model, []
        before = {key: buffer.clone() for key, buffer in model.named_buffers()}
        with self.engine.evaluating() as forward:
            for part, counts in parts:
                with _lone_sample(model, filler=not counts) if len(part) == 1 else nullcontext():
                    results.append(run(forward, part))
        for key, buffer in before.items():
            model.get_buffer(key).data = buffer
        return results

    def _loss(
        self,
        measure: Measure,
        samples: int,
        counts: bool,
        weight: Tensor | int | None,
        shares: list[WeightedSum],
        until_backward: ExitStack,
    ) -> Loss:
        def loss(forward: Forward) -> Tensor:
            until_backward.close()  # the part before has had its backward pass, in which a checkpoint runs again
            if samples == 1:
                until_backward.enter_context(_lone_sample(self.engine.model, filler=not counts))
            own = measure(forward)
            own = own if counts else WeightedSum(own.sum * 0, own.weight * 0)
            shares.append(WeightedSum(own.sum.detach(), own.weight))
            divisor = self.ranks.sum(own.weight) if weight is None else weight
            return own.sum / (divisor if isinstance(divisor, int) else divisor.where(divisor != 0, 1))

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


def scores_of(task: Task, forward: Forward, batch: Batch) -> Tensor:
    return required_tensor(task.call(forward, batch.arguments))


def share_coupled_loss(
    task: Task, parts: list[tuple[Batch, bool]], rehearsed: list[Tensor], ranks: Ranks
) -> tuple[list[Measure], Tensor]:
    """Each part's measure and the whole weight of a loss that needs the site's whole batch at once, such as Cox's.

    Every rank takes the loss on all the scores of a rehearsal, and its gradient by each score. A part then only has to
    carry its own scores' gradient back through the model. A part that does not count is a filler.
    """
    sizes = [len(part) * counts for part, counts in parts]
    own = [
        (scores[:size].cpu(), part.labels[:size].cpu())
        for scores, (part, _), size in zip(rehearsed, parts, sizes, strict=True)
    ]
    everyone = [pair for pairs in ranks.gather(own) for pair in pairs]
    scores, labels = (torch.cat(side).to(ranks.device) for side in zip(*everyone, strict=True))
    whole = task.loss_of(scores.requires_grad_(), labels)
    (gradient,) = torch.autograd.grad(whole.sum, scores)
    gradients = gradient.split([len(piece) for piece, _ in everyone])[ranks.rank * len(parts) :]
    weight = torch.as_tensor(whole.weight, device=ranks.device)

    def measure(index: int, forward: Forward) -> WeightedSum:
        carried = (scores_of(task, forward, parts[index][0])[: sizes[index]] * gradients[index]).sum()
        reports = ranks.first and index == 0  # one part stands for the whole in the logs
        return WeightedSum(carried - carried.detach() + whole.sum.detach() * reports, weight * reports)

    return [partial(measure, index) for index in range(len(parts))], weight
