"""What a model's outputs mean to the metrics. Where only the loss could tell and does not, they are not scored."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sitefold.data.sample_seeds import globals_restored

Meaning = Literal["logit", "probability", "value", "unknown"]


class Reading(NamedTuple):
    """Scores and labels in the form that the metrics of `task` take."""

    task: str
    scores: Tensor
    labels: Tensor


def meaning_of(loss: Callable[[Tensor, Tensor], float], scores: Tensor, labels: Tensor) -> Meaning:
    """Of one score for each label, found by trying the loss on made-up ones of these shapes.

    On the CPU, since on a GPU a score out of range would end the process.
    """

    def tried(score: float, label: int) -> float:
        given = torch.full((2, *scores.shape[1:]), score), torch.full((2, *labels.shape[1:]), label, dtype=labels.dtype)
        try:
            with globals_restored():
                return loss(*given)
        except Exception:  # as binary_cross_entropy does, outside 0 to 1
            return math.nan

    if tried(-8.0, 0) < tried(0.0, 0) and tried(8.0, 1) <= tried(1.0, 1):
        return "logit"
    if tried(2.9, 3) > tried(3.0, 3) < tried(3.1, 3):
        return "value"
    within = tried(0.1, 0) < tried(0.5, 0) and tried(0.9, 1) < tried(0.5, 1)
    return "probability" if within and math.isnan(tried(8.0, 0) + tried(-8.0, 1)) else "unknown"


def read_as(meaning: Meaning, scores: Tensor, labels: Tensor, several: bool) -> Reading | None:
    """One score for each label. Unless there are `several` labels, a single score is one for two classes."""
    if meaning == "value":
        return Reading("regress", scores, labels)
    if meaning == "unknown" or scores.ndim > 2:
        return None
    logits = (scores.logit() if meaning == "probability" else scores).reshape(len(labels), -1)
    flags = labels.long().where((labels == 0) | (labels == 1), -1).reshape(logits.shape)
    if several or logits.shape[1] > 1:
        return Reading("multilabel", logits, flags)
    return Reading("classify", torch.cat([-logits, logits], 1) / 2, flags.flatten())
