"""What a model learns: how a batch becomes a loss, metrics and predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sitefold.config import schema
from sitefold.data.positive import positive_class
from sitefold.errors import InputError
from sitefold.metrics.base import Metric
from sitefold.metrics.catalog import ABOUT_THE_POSITIVE, METRICS, Criterion
from sitefold.metrics.score import Score
from sitefold.models.building import is_users_own
from sitefold.tasks.readings import LastLayers, Reading, Returns, are_bounded, as_logits, check_returns
from sitefold.tensors import Arguments, Batch
from sitefold.usercode import load_object

Forward = Callable[..., Any]
IGNORED = -100  # the label that torch's class losses pass over
VOID = 255  # in a mask, as a negative number is: a pixel with no label


class WeightedSum(NamedTuple):
    """A mean before its division, so that the parts of a batch can be added up first."""

    sum: Tensor
    weight: Tensor | int  # samples, pixels or tokens


class Scored(NamedTuple):
    sums: dict[str, WeightedSum]  # the loss, and the user's own metrics
    states: dict[str, Tensor]  # the built-in metrics, but for those that take a whole test set
    reading: Reading | None
    scores: Tensor | None = None  # as the model gave them

    def as_score(self, samples: int) -> Score:
        sums, weights = ({name: float(pair[side]) for name, pair in self.sums.items()} for side in (0, 1))
        return Score(
            samples=samples, sums=sums, weights=weights, states={k: s.tolist() for k, s in self.states.items()}
        )


class Task(ABC):
    """The user's own `model.loss` takes the place of a task's `built_in_loss`."""

    couples_samples = False  # its loss needs all of a batch's, or a test set's, scores and labels at once
    has_classes = False  # its outputs are logits or probabilities
    checks_any_loss = False  # `check_labels` holds under a user's loss too
    built_in_losses: tuple[str, ...] = ()  # those that `model.loss` may name
    class_weights: Tensor | None = None  # on the copy that trains
    first_format = 3  # of the run, which keeps the rules that it began with
    positive: int | None = 1  # of two classes; None where it is not known
    returns: Returns | None = None  # what the model's outputs are, once the trial has seen some
    _declared_positive: str | None = None

    def __init__(self, name: str, model: schema.Model, loss: str | None, named: str | None) -> None:
        """`named` is the task that the job or its data names, if either does."""
        self.name, self.loss_name, self.named = name, loss, named
        self.criterion = Criterion.of(model.best_by, named)
        self.best_by, self.declared_returns = model.best_by, model.returns
        self.users_loss = load_object(loss, "model.loss") if loss and ":" in loss else None
        self.users_metrics = load_object(model.metrics, "model.metrics") if model.metrics else None
        self._plain_layout = is_users_own(model) or bool(model.hf)
        self._gives_logits = bool(model.hf) and loss != "own"
        self.has_users_loss = loss == "own" or bool(self.users_loss)
        self.weighs_samples = True  # every loss's weight is its batch's size; the trial finds out

    @abstractmethod
    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum: ...

    def predict(self, forward: Forward, inputs: Arguments, classes: int) -> Tensor:
        """For each sample, its numbers; or in a task of classes, each one's probability."""
        scores = required_tensor(self.call(forward, inputs))
        return scores.reshape(len(scores), -1)

    def check_labels(self, scores: Tensor, labels: Tensor, needed: int | None) -> None:  # noqa: B027
        """Refuse labels that the built-in loss would misread. `needed` is how many outputs all the labels need."""

    def declare(self, data: schema.Data, classes: list[str] | None, first_format: int = 3) -> None:
        """Take the run's classes, and the rules that it began with."""
        self.first_format, self._declared_positive = first_format, None if data.time else data.positive
        self.positive = positive_class(classes, self._declared_positive, first_format)
        if first_format < 3 and not self.has_users_loss:  # its loss has taken any outputs for logits
            self.declared_returns = self.declared_returns or "logits"

    def check_positive(self, reading: Reading | None, own_metrics: Collection[str]) -> None:
        has_two = reading and reading.task == "classify" and reading.scores.shape[1] == 2
        if self._declared_positive and not has_two:
            raise InputError("data.positive is for a model that tells two classes apart, and this is none. Remove it.")
        name = self.criterion.name
        if has_two and self.positive is None and name in ABOUT_THE_POSITIVE and name not in own_metrics:
            raise InputError(f'model.best_by = "{name}" needs the positive class. Name it: data.positive = "CLASS".')

    def outputs(self, forward: Forward, batch: Batch) -> Any:
        return self.call(forward, batch.arguments)

    def weight_from_labels(self, batch: Batch) -> Tensor | None:
        """The loss's weight, where it can be told without running the model."""
        return None

    def count_classes(self, labels: Tensor, classes: int) -> Tensor:
        """What `balancing` needs to know of some labels. It adds up over batches."""
        raise InputError(f"model.class_weights needs classes, and the task is {self.name}. Remove it.")

    def balancing(self, counts: Tensor) -> Tensor:
        """Weights by which every class that is there counts the same."""
        return (counts.sum() / (counts * counts.count_nonzero())).where(counts > 0, 1)

    def run(self, forward: Forward, batch: Batch) -> tuple[WeightedSum, Any]:
        """The loss, and the model's outputs."""
        outputs = self.call(forward, batch.arguments)
        return self.loss_of(outputs, batch.labels), outputs

    def loss_of(self, outputs: Any, labels: Tensor) -> WeightedSum:
        if self.users_loss:
            return as_loss(self.users_loss(*_aligned(outputs, labels)), labels, str(self.loss_name))
        return self.built_in_loss(required_tensor(outputs), labels)

    def call(self, forward: Forward, inputs: Arguments) -> Any:
        if isinstance(inputs, dict):
            outputs = forward(**inputs)
        else:  # Users' models often flatten with `view`, which fails on channels_last.
            outputs = forward(*(tensor.contiguous() if self._plain_layout else tensor for tensor in inputs))
        return outputs["logits"] if self._gives_logits and isinstance(outputs, Mapping) else outputs

    def scores_to_predict(self, forward: Forward, inputs: Arguments) -> Tensor:
        scores = required_tensor(self.call(forward, inputs))
        if not self.returns:
            self.learn_returns(scores, lambda: self.call(forward, inputs))
        return scores

    def learn_returns(self, scores: Tensor, compute: Callable[[], Any]) -> None:
        """Class scores are what `model.returns` says, or else what the model's last layer gives."""
        self.returns = self.declared_returns or "logits"
        if not self.declared_returns and are_bounded(scores):
            with LastLayers() as layers:
                self.returns = layers.returns(required_tensor(compute()), self.first_format)
        check_returns(self.returns, scores)

    def check_logits(self, outputs: Any, labels: Tensor) -> None:
        """Ask where the user's loss plainly does not take each label's score for its logit."""
        is_assumed = self.users_loss and self.returns == "logits" and not self.declared_returns
        if not is_assumed or required_tensor(outputs).numel() != labels.numel():
            return
        if self.cost(outputs, labels.float() * 6 - 3, labels) > self.cost(outputs, labels * 0, labels):
            self.returns = "unknown"
            raise InputError(
                f"With labels of 0 and 1, an output is the logit of 1, but the loss ({self.loss_name}) rises as such "
                'logits come right. Let it take logits, end the model in a sigmoid, or set model.task = "regress".'
            )

    def cost(self, outputs: Any, scores: Tensor, labels: Tensor) -> float:
        """The loss with these scores in place of the model's."""
        scores = scores.float().reshape(required_tensor(outputs).shape)
        given = tree_map_only(Tensor, lambda one: scores if one.shape == scores.shape else one, outputs)
        return float(self.loss_of(given, labels).sum)

    def score(self, forward: Forward, batch: Batch) -> Scored:
        loss, outputs = self.run(forward, batch)
        sums, scores = {"loss": loss} | self._users_sums(outputs, batch), main_tensor(outputs)
        if scores is None or not (reading := self.reading_of(loss, scores, batch.labels)):
            return Scored(sums, {}, None, scores)
        by_batch = {name: one for name, one in self.metrics_for(reading).items() if not one.whole and name not in sums}
        return Scored(sums, {name: one.update(*reading[1:]) for name, one in by_batch.items()}, reading, scores)

    def reading_of(self, loss: WeightedSum, scores: Tensor, labels: Tensor) -> Reading | None:
        """For a task whose metrics follow from its loss, which would be costly to take twice."""
        return self.read(scores, labels)

    def read(self, scores: Tensor, labels: Tensor) -> Reading | None:
        """For the built-in metrics. None where nobody knows what the scores mean."""
        return Reading(self.name, scores, labels)

    def read_one_score_each(self, scores: Tensor, labels: Tensor) -> Reading | None:
        """One score for each label: a regression's values, or the scores of labels that are 0 or 1."""
        if scores.squeeze().shape != labels.squeeze().shape or not scores.ndim or self.returns in (None, "unknown"):
            return None
        if self.returns == "values":
            return Reading("regress", scores, labels)
        if scores.ndim > 2:
            return None
        logits = as_logits(scores, self.returns, each=True).reshape(len(labels), -1)
        flags = labels.long().where((labels == 0) | (labels == 1), -1).reshape(logits.shape)
        if self.named == "multilabel" or logits.shape[1] > 1:
            return Reading("multilabel", logits, flags)
        return Reading("classify", torch.cat([-logits, logits], 1) / 2, flags.flatten())

    def metrics_for(self, reading: Reading) -> dict[str, Metric]:
        task, scores, labels = reading
        found = {name: one.about(self.positive) for name, one in METRICS.items() if task in one.tasks}
        return {name: one for name, one in found.items() if one.applies(scores, labels)}

    def _users_sums(self, outputs: Any, batch: Batch) -> dict[str, WeightedSum]:
        if not self.users_metrics:
            return {}
        if outputs is None:
            raise InputError("model.metrics needs the model's outputs. Return (loss, outputs) from the model.")
        values = self.users_metrics(*_aligned(outputs, batch.labels))
        if not isinstance(values, Mapping):
            raise InputError(f"model.metrics returned a {type(values).__name__}. Return a dict of names and values.")
        if taken := [name for name in ("loss", "samples") if name in values]:
            raise InputError(f"model.metrics returns {taken[0]!r}, which Sitefold reports itself. Rename it.")
        return {str(name): _summed(value, batch.labels, f"The metric {name!r}") for name, value in values.items()}

    def misfit(self, name: str, scores: Tensor, labels: Tensor, cure: str) -> InputError:
        return InputError(
            f"The loss {name} cannot compare outputs of shape {list(scores.shape)} "
            f"with {labels.dtype} labels of shape {list(labels.shape)}. {cure}."
        )


def as_loss(loss: Any, labels: Tensor, origin: str) -> WeightedSum:
    if not isinstance(loss[0] if isinstance(loss, tuple) and len(loss) == 2 else loss, Tensor):
        raise InputError(f"{origin} gave a {type(loss).__name__} as the loss. Give a tensor, or (sum, weight).")
    return _summed(loss, labels, origin)


def _summed(given: Any, labels: Tensor, origin: str) -> WeightedSum:
    """From a sum and a weight, the batch's mean, or values for each sample. Several for one count as their mean."""
    if isinstance(given, tuple) and len(given) == 2:
        total, weight = (torch.as_tensor(one, device=labels.device).float().sum() for one in given)
        if weight.requires_grad:
            raise InputError(
                f"{origin} gave a pair, which means (sum, weight), and its second part has a gradient. A weight is a "
                "count, such as of labelled pixels. For a loss with several terms, return only their total."
            )
        return WeightedSum(total, weight)
    values, count = torch.as_tensor(given, device=labels.device).float(), len(labels)
    if values.numel() != 1 and values.shape[0] != count:
        raise InputError(
            f"{origin} gave shape {list(values.shape)} for {count} samples. Give their mean, or one value each."
        )
    return WeightedSum(values.sum() if values.numel() == count else values.mean() * count, count)


def is_zero_or_one(labels: Tensor) -> bool:
    return bool(((labels == 0) | (labels == 1)).all())


def _aligned(outputs: Any, labels: Tensor) -> tuple[Any, Tensor]:
    """For the user's functions: fp32 outputs, and labels that will not broadcast (N, 1) against (N,) to (N, N)."""
    if not isinstance(outputs, Tensor):
        return outputs, labels
    if {outputs.shape[1:], labels.shape[1:]} == {(), (1,)}:
        labels = labels.reshape(outputs.shape)
    return outputs.float(), labels


def main_tensor(outputs: Any) -> Tensor | None:
    """The outputs themselves, their `logits`, or the first of several."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif isinstance(outputs, tuple | list) and outputs:
        outputs = outputs[0]
    return outputs.float() if isinstance(outputs, Tensor) else None


def required_tensor(outputs: Any) -> Tensor:
    if (tensor := main_tensor(outputs)) is None:
        raise InputError(f"The model returned a {type(outputs).__name__}. Return a tensor, or give a model.loss.")
    return tensor
