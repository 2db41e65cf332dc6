"""Which samples and which learning rate each step has: a function of the step's number, so any step can be first."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sitefold.config.schema import Scheduler, Settings, Train
from sitefold.data.base import LabelledRows, LoadedData
from sitefold.errors import InputError
from sitefold.seeds import derive_seed
from sitefold.tasks.base import Task
from sitefold.tasks.trial import Use

_SCORING_BATCHES = 4  # without gradients, this many training batches fit in the same memory
_STEPS_TRIED = 10_000


def scoring_batch_size(train: Train, ranks: int) -> int:
    """For each rank."""
    return math.ceil(train.site_batch_size(ranks) / ranks / train.accumulation) * _SCORING_BATCHES


def planned_use(train: Train, ranks: int, sites: int, test_samples: int, outputs: int) -> Use:
    size = scoring_batch_size(train, ranks)
    cuts_scoring = test_samples > 0 and (ranks > 1 or sites > 1 or test_samples > size)
    rounding = 1e-3 if train.precision == "fp32" else 3e-2
    return Use(size, ranks > 1 or train.accumulation > 1, cuts_scoring, outputs, rounding, test_samples)


@dataclass(frozen=True)
class Plan:
    train: Train
    samples: int
    ranks: int
    rounds: int
    seed: int  # the site's own
    scheduler: Scheduler | None = None  # in place of train.schedule
    even: bool = False  # an epoch's batches have one size, so that no short one adds its noise

    @property
    def batch_size(self) -> int:
        return self.train.site_batch_size(self.ranks)

    @property
    def sample_rate(self) -> float:
        """For batches that are drawn by lot."""
        return min(1.0, self.batch_size / self.samples)

    @property
    def steps_an_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    @property
    def steps_a_round(self) -> int:
        return self.train.steps or self.train.epochs * self.steps_an_epoch

    @property
    def total_steps(self) -> int:
        whole = self.rounds * self.steps_a_round
        return min(whole, self.train.max_steps or whole)

    def steps(self, round_number: int) -> range:
        """Counted from 0 over the whole run. A missed round's steps are skipped."""
        end = min(round_number * self.steps_a_round, self.total_steps)
        return range(min((round_number - 1) * self.steps_a_round, end), end)

    def lr(self, step: int) -> float:
        if self.scheduler:
            return _deepspeed_lr(self.scheduler, self.train, step, self.total_steps)
        warmup = self.train.warmup_steps
        if step < warmup:
            return self.train.lr * (step + 1) / warmup
        if self.train.schedule == "constant":
            return self.train.lr
        return self.train.lr * (1 + math.cos(math.pi * (step - warmup) / (self.total_steps - warmup))) / 2

    def batches(self, steps: range) -> Iterator[tuple[Tensor, int]]:
        """Each step's samples for the whole site, and the seed of their augmentation."""
        order: tuple[Tensor, ...] = ()
        seed = 0
        for step in steps:
            epoch, position = divmod(step, self.steps_an_epoch)
            if position == 0 or not order:
                seed = derive_seed(self.seed, "epoch", epoch)
                rows = torch.randperm(self.samples, generator=torch.Generator().manual_seed(seed))
                order = rows.tensor_split(self.steps_an_epoch) if self.even else rows.split(self.batch_size)
            yield order[position], seed

    def parts(self, batch: Tensor, rank: int, lengths: Callable[[Tensor], Tensor] | None = None) -> tuple[Tensor, ...]:
        """One rank's parts of a batch. Some may be empty; over all ranks they are the batch, once.

        With `lengths`, samples of like length share a part, which then needs less padding.
        """
        if self.ranks == self.train.accumulation == 1:
            return (batch,)
        share = batch.tensor_split(self.ranks)[rank]
        return (share[lengths(share).argsort(stable=True)] if lengths else share).tensor_split(self.train.accumulation)


def _deepspeed_lr(scheduler: Scheduler, train: Train, step: int, run_steps: int) -> float:
    """The rate of one of DeepSpeed's schedulers, as a function of the step: so it goes on across rounds, under DDP too.

    DeepSpeed moves its scheduler after a step, and counts from -1: so the first two steps have the lowest rate.
    """
    done, warmup, total = step - 1, max(2, train.warmup_steps), scheduler.total_num_steps or run_steps
    warming = math.log(max(1, done + 1), warmup) if scheduler.warmup_type == "log" else max(0, done) / warmup
    if scheduler.type != "WarmupCosineLR":
        later = max(0, total - done) / max(1, total - warmup) if scheduler.type == "WarmupDecayLR" else 1.0
        highest = train.lr if scheduler.warmup_max_lr is None else scheduler.warmup_max_lr
        return _between(scheduler.warmup_min_lr, highest, warming if done < warmup else later)
    if done < warmup:
        return train.lr * _between(scheduler.warmup_min_ratio, 1, warming) * (done >= 0)
    progress = min(1, (done - warmup + 1) / max(1, total - warmup))
    return train.lr * _between(scheduler.cos_min_ratio, 1, (1 + math.cos(math.pi * progress)) / 2)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share


def check_learnable(plan: Plan, task: Task, settings: Settings, loaded: LoadedData, is_only_site: bool) -> None:
    """Refuse a new run that could learn nothing."""
    if not any(map(plan.lr, range(min(plan.total_steps, _STEPS_TRIED)))):
        cure = "Raise the scheduler's rates, or take more steps" if plan.train.lr else "Raise train.lr, or remove it"
        raise InputError(f"The learning rate is 0 in all {plan.total_steps:,} step(s), so nothing is learned. {cure}.")
    if task.name == "survival" and plan.batch_size == 1 and not task.has_users_loss:
        raise InputError(
            "Cox's loss compares the patients of a batch, and with a batch of one it is always 0. Raise "
            "train.batch_size, or remove it. To save memory, take the batch in parts with train.accumulation."
        )
    # One site of several may well have a single class. With privacy, a refusal would tell of the labels.
    if (is_only_site or settings.data.split != "none") and not settings.privacy:
        _check_labels(loaded, task)


def _check_labels(loaded: LoadedData, task: Task) -> None:
    pool = loaded.pool
    if (labels := pool.labels if isinstance(pool, LabelledRows) else pool.class_labels()) is None:
        return
    labels = labels[loaded.train]
    if task.name == "survival" and not labels[:, 1].any():
        raise InputError("No training patient has had the event, so nothing can be learned. Check data.event.")
    if task.name in ("classify", "regress", "multilabel") and not task.has_users_loss and (labels == labels[0]).all():
        raise InputError(
            f"All {len(labels):,} training samples have the same {'class' if task.name == 'classify' else 'target'}, "
            "so nothing can be learned. Check data.path, data.target and data.limit."
        )
