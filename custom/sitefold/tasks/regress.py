"""Numbers for each sample."""

from torch import Tensor
from torch.nn import functional

from sitefold.errors import InputError
from sitefold.tasks.base import Forward, Task, WeightedSum


class Regress(Task):
    @staticmethod
    def fits(loss: str | None, labels: Tensor) -> bool:
        return loss in ("mse", "l1") or (labels.is_floating_point() and loss not in ("cross_entropy", "nll"))

    def built_in_loss(self, scores: Tensor, labels: Tensor) -> WeightedSum:
        if scores.squeeze().shape != labels.squeeze().shape:
            raise self.misfit(self.loss_name or "mse", scores, labels, "They must match: check model.outputs")
        distance = functional.l1_loss if self.loss_name == "l1" else functional.mse_loss
        return WeightedSum(distance(scores, labels.float().reshape(scores.shape)) * len(labels), len(labels))

    def predict(self, forward: Forward, inputs: tuple[Tensor, ...]) -> Tensor:
        raise InputError("This model gives numbers, not classes. Load model.safetensors in a script of your own.")
