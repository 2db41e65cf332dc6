"""A class for each sample, or for each of its pixels."""

from torch import Tensor
from torch.nn import functional

from sitefold.metrics.accuracy import are_classes
from sitefold.tasks.base import Forward, Task, WeightedSum, required_tensor


class Classify(Task):
    @staticmethod
    def fits(loss: str | None, labels: Tensor) -> bool:
        return loss in ("cross_entropy", "nll") or not labels.is_floating_point()

    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        name = self.loss_name or "cross_entropy"
        if labels.is_floating_point():
            if name == "nll" or labels.shape != scores.shape or labels.ndim < 2:
                raise self.misfit(name, scores, labels, 'Give classes as integers, or set model.loss = "mse"')
        elif scores.ndim < 2 or scores.shape[:1] + scores.shape[2:] != labels.shape:
            raise self.misfit(name, scores, labels, "The model must give one score for each class")
        total = (functional.nll_loss if name == "nll" else functional.cross_entropy)(scores, labels, reduction="sum")
        return WeightedSum(total / scores.shape[2:].numel(), len(labels))

    def likeliest(self, scores: Tensor, labels: Tensor) -> Tensor | None:
        return scores.argmax(1) if are_classes(scores, labels) else None

    def predict(self, forward: Forward, inputs: tuple[Tensor, ...]) -> Tensor:
        return required_tensor(self.call(forward, inputs)).softmax(1)
