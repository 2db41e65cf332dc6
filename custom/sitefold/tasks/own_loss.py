"""A model that is given the labels too, and returns its own loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sitefold.errors import InputError
from sitefold.tasks.base import Forward, WeightedSum, as_loss
from sitefold.tasks.classify import Classify
from sitefold.tensors import Arguments, Batch


class OwnLoss(Classify):
    @staticmethod
    def fits(loss: str | None, labels: Tensor) -> bool:
        return loss == "own"

    def run(self, forward: Forward, batch: Batch) -> tuple[WeightedSum, Any]:
        if batch.by_name:
            result = forward(**batch.tensors)
        else:
            result = self.call(lambda *inputs: forward(*inputs, batch.labels), batch.inputs)
        if isinstance(result, Mapping) and "loss" in result:
            result = result["loss"], result.get("logits")
        loss, outputs = result[:2] if isinstance(result, tuple | list) and len(result) > 1 else (result, None)
        return as_loss(loss, batch, 'With model.loss = "own", the model'), outputs

    def outputs(self, forward: Forward, batch: Batch) -> None:
        return None

    def predict(self, forward: Forward, inputs: Arguments, classes: int) -> Tensor:
        try:
            return super().predict(forward, inputs, classes)
        except TypeError as error:
            raise InputError(f"To predict, the model must give its outputs without labels ({error}).") from None
