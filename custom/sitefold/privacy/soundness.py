"""Refusing a model whose training would tell more of a sample than its clipped gradient."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sitefold.data.base import Request, Samples
from sitefold.data.sample_seeds import globals_restored
from sitefold.errors import InputError, SitefoldError
from sitefold.privacy.per_sample import PerSampleGradients, unsupported
from sitefold.tasks.base import Task
from sitefold.tasks.trial import depending_on_the_cut
from sitefold.tensors import Batch, frozen_modules

_PROBED = 4
_CLOSE = 1e-2  # of the norm; tf32 rounds to about a thousandth


def checked_gradients(model: nn.Module, task: Task, samples: Samples, device: torch.device) -> PerSampleGradients:
    """It tries a few real samples. What it finds stays at the site."""
    _check_layers(model)
    rows = torch.linspace(0, len(samples) - 1, min(_PROBED, len(samples))).long()
    batch = next(samples.batches([Request(rows)], device))
    with globals_restored():
        _check_loss(model, task, batch)
        gradients, before = PerSampleGradients(model, task), held_still(model, trainable_too=True)
        try:
            _check_gradients(gradients, batch)
        except SitefoldError:
            raise
        except Exception as error:
            raise unsupported(error) from None
    check_unchanged(before, held_still(model, trainable_too=True))
    return gradients


def held_still(model: nn.Module, trainable_too: bool = False) -> dict[str, Tensor]:
    """Copies of the buffers, which no optimizer steps. Frozen parameters are watched by their checksums."""
    small = ((key, one) for key, one in model.named_parameters() if trainable_too and one.requires_grad)
    return {key: tensor.detach().clone() for key, tensor in (*model.named_buffers(), *small)}


def check_unchanged(before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    for key, tensor in before.items():
        if key in after and tensor.shape == after[key].shape and not tensor.nan_to_num().equal(after[key].nan_to_num()):
            raise moved_without_noise(key)


def moved_without_noise(key: str) -> InputError:
    return InputError(
        f"The model changes its {key} as it runs, and [privacy] protects only what an optimizer changes. Make it a "
        "constant, or take that layer out."
    )


def _check_layers(model: nn.Module) -> None:
    frozen = set(frozen_modules(model))
    for name, module in model.named_modules():
        if (isinstance(module, _BatchNorm) or getattr(module, "track_running_stats", False)) and module not in frozen:
            raise InputError(
                f"The model's {name} is a {type(module).__name__} that trains: it mixes a batch's samples, and its "
                "statistics would leave with no noise. With [privacy], use GroupNorm or LayerNorm, or freeze it with "
                "model.freeze."
            )
        if getattr(module, "max_norm", None) or getattr(module, "scale_grad_by_freq", False):
            raise InputError(f"The model's {name} acts on the whole batch. Drop max_norm and scale_grad_by_freq.")


@torch.no_grad()
def _check_loss(model: nn.Module, task: Task, batch: Batch) -> None:
    model.eval()
    if task.couples_samples or (task.has_users_loss and "loss" in depending_on_the_cut(task, model, batch, _CLOSE)):
        raise InputError(
            f"The loss ({task.loss_name}) couples the samples of a batch, and [privacy] needs each sample's own. Give "
            "one that is a mean over samples."
        )


def _check_gradients(gradients: PerSampleGradients, batch: Batch) -> None:
    """The rows must add up to the true gradient, and the first sample's must not change with the others."""
    torch.manual_seed(0)
    rows, whole = gradients.of(batch)
    scale = _CLOSE * sum(float(one.norm()) for one in rows) / len(batch) ** 0.5
    for key, each, total in zip(gradients.parameters, rows, whole, strict=True):
        if float((each.sum(0) - total).norm()) > max(_CLOSE * float(each.norm()), _CLOSE * scale):
            raise unsupported(f"{key} is used outside its own layer's forward, or on an input that is not the batch's")
    for others in (torch.zeros(len(batch)).long(), torch.tensor([0, *[len(batch) - 1] * (len(batch) - 1)])):
        torch.manual_seed(0)
        again, _ = gradients.of(Batch({name: one[others] for name, one in batch.tensors.items()}, batch.by_name))
        first, second = (torch.cat([one[0].flatten() for one in found]) for found in (rows, again))
        if float((first - second).norm()) > _CLOSE * float(first.norm()):
            raise InputError(
                "One sample's gradient changes with the others in its batch, so clipping would not bound what it "
                "tells. With [privacy], the model must treat each sample alone, with no mean or mixing across them."
            )
