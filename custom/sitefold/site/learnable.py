"""Refusing a new run that could learn nothing."""

from sitefold.data.base import LabelledRows, LoadedData
from sitefold.errors import InputError
from sitefold.settings.schema import Settings
from sitefold.site.plan import Plan
from sitefold.tasks.base import Task

_STEPS_TRIED = 10_000


def check_learnable(plan: Plan, task: Task, settings: Settings, loaded: LoadedData, is_only_site: bool) -> None:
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
