"""Loss and metrics as sums over a batch's samples, so that ranks and sites can add them and divide once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sitefold.errors import InputError
from sitefold.models.building import is_users_own
from sitefold.settings import schema
from sitefold.tensors import Batch
from sitefold.usercode import load_object

Forward = Callable[..., Any]

_USUAL_LOSS = {"mnist_cnn": "nll", "boolops": "own"}
_CLASS_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": functional.cross_entropy,
    "nll": functional.nll_loss,
}
_DISTANCES: dict[str, Callable[..., Tensor]] = {"mse": functional.mse_loss, "l1": functional.l1_loss}
_RESERVED_METRICS = ("loss", "samples")


class Objective:
    def __init__(self, model: schema.Model) -> None:
        self._loss = model.loss or _USUAL_LOSS.get(model.name)
        self._users_loss = load_object(self._loss, "model.loss") if self._loss and ":" in self._loss else None
        self._users_metrics = load_object(model.metrics, "model.metrics") if model.metrics else None
        self._plain_layout = is_users_own(model)

    def loss_sum(self, forward: Forward, batch: Batch) -> Tensor:
        return self._run(forward, batch)[0]

    def score(self, forward: Forward, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
        """The batch's sums, and the predicted classes where the labels are classes."""
        loss, outputs = self._run(forward, batch)
        sums, predicted = {"loss": loss.detach()}, None
        scores = _main_tensor(outputs)
        if scores is not None and self._loss not in _DISTANCES and _are_classes(scores, batch.labels):
            predicted = scores.argmax(1)
            sums["accuracy"] = (predicted == batch.labels).sum(dtype=torch.float32)
        if self._users_metrics:
            sums |= self._metric_sums(outputs, batch)
        return sums, predicted

    def outputs(self, forward: Forward, inputs: tuple[Tensor, ...]) -> Tensor:
        return _required_tensor(forward(*self._arranged(inputs)))

    def _arranged(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        # Users' models often flatten with `view`, which fails on channels_last.
        return tuple(tensor.contiguous() for tensor in inputs) if self._plain_layout else inputs

    def _run(self, forward: Forward, batch: Batch) -> tuple[Tensor, Any]:
        inputs, labels = self._arranged(batch.inputs), batch.labels
        if self._loss == "own":
            result = forward(*inputs, labels)
            loss, outputs = result[:2] if isinstance(result, tuple | list) and len(result) > 1 else (result, None)
            return _loss_sum(loss, len(batch), 'With model.loss = "own", the model'), outputs
        outputs = forward(*inputs)
        if self._users_loss:
            return _loss_sum(self._users_loss(*_aligned(outputs, labels)), len(batch), str(self._loss)), outputs
        name = self._loss or ("mse" if labels.is_floating_point() else "cross_entropy")
        return _built_in_loss_sum(name, _required_tensor(outputs), labels), outputs

    def _metric_sums(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        if outputs is None:
            raise InputError("model.metrics needs the model's outputs. Return (loss, outputs) from the model.")
        values = self._users_metrics(*_aligned(outputs, batch.labels))  # type: ignore[misc]
        if not isinstance(values, Mapping):
            raise InputError(
                f"model.metrics returned a {type(values).__name__}. It must return a dict of names and values."
            )
        if taken := [name for name in _RESERVED_METRICS if name in values]:
            raise InputError(
                f"model.metrics returns {taken[0]!r}, which Sitefold reports itself. Give it another name."
            )
        return {
            str(name): _summed(
                torch.as_tensor(value, device=batch.labels.device).detach(), len(batch), f"The metric {name!r}"
            )
            for name, value in values.items()
        }


def _built_in_loss_sum(name: str, outputs: Tensor, labels: Tensor) -> Tensor:
    count = len(labels)
    if name in _DISTANCES:
        if outputs.squeeze().shape != labels.squeeze().shape:
            raise _misfit(name, outputs, labels, "They must match: check model.outputs")
        return _DISTANCES[name](outputs, labels.float().reshape(outputs.shape)) * count
    if labels.is_floating_point():
        if name == "nll" or labels.shape != outputs.shape or labels.ndim < 2:
            raise _misfit(name, outputs, labels, 'Give classes as integers, or set model.loss = "mse"')
    elif outputs.ndim < 2 or outputs.shape[:1] + outputs.shape[2:] != labels.shape:
        raise _misfit(name, outputs, labels, "The model must give one score for each class")
    if outputs.ndim == 2:
        return _CLASS_LOSSES[name](outputs, labels, reduction="sum")
    return _summed(_CLASS_LOSSES[name](outputs, labels, reduction="none"), count, name)


def _misfit(name: str, outputs: Tensor, labels: Tensor, cure: str) -> InputError:
    return InputError(
        f"The loss {name} cannot compare outputs of shape {list(outputs.shape)} "
        f"with {labels.dtype} labels of shape {list(labels.shape)}. {cure}."
    )


def _loss_sum(loss: Any, count: int, origin: str) -> Tensor:
    if not isinstance(loss, Tensor):
        raise InputError(f"{origin} gave a {type(loss).__name__} as the loss. It must be a tensor.")
    return _summed(loss, count, origin)


def _summed(values: Tensor, count: int, origin: str) -> Tensor:
    """From the batch's mean, or from values for each sample. Several for one sample count as their mean."""
    if values.numel() != 1 and values.shape[0] != count:
        raise InputError(
            f"{origin} gave shape {list(values.shape)} for {count} samples. Give their mean, or one value each."
        )
    return values.float().sum() if values.numel() == count else values.float().mean() * count


def _aligned(outputs: Any, labels: Tensor) -> tuple[Any, Tensor]:
    """For the user's functions: fp32 outputs, and labels that will not broadcast (N, 1) against (N,) to (N, N)."""
    if not isinstance(outputs, Tensor):
        return outputs, labels
    if {outputs.shape[1:], labels.shape[1:]} == {(), (1,)}:
        labels = labels.reshape(outputs.shape)
    return outputs.float(), labels


def _main_tensor(outputs: Any) -> Tensor | None:
    """The outputs themselves, their `logits`, or the first of several."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif isinstance(outputs, tuple | list) and outputs:
        outputs = outputs[0]
    return outputs.float() if isinstance(outputs, Tensor) else None


def _required_tensor(outputs: Any) -> Tensor:
    if (tensor := _main_tensor(outputs)) is None:
        raise InputError(
            f"The model returned a {type(outputs).__name__}. Return a tensor, or give a model.loss of your own."
        )
    return tensor


def _are_classes(scores: Tensor, labels: Tensor) -> bool:
    return not labels.is_floating_point() and labels.ndim == 1 and scores.ndim == 2 and scores.shape[1] > 1
