"""The rates of DeepSpeed's schedulers, as functions of the step. So they go on across rounds, under DDP too."""

import math

from sitefold.settings.schema import Scheduler, Train


def scheduled_lr(scheduler: Scheduler, train: Train, step: int, run_steps: int) -> float:
    """DeepSpeed moves its scheduler after a step, and counts from -1: so the first two steps have the lowest rate."""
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
