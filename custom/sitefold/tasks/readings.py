"""What a model's outputs mean (`model.returns`), and their form for the metrics."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sitefold.errors import InputError

Returns = Literal["logits", "probabilities", "log_probabilities", "values", "unknown"]
_MADE_BY: dict[str, Returns] = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"), "logits"),
    **dict.fromkeys(("sigmoid", "hardsigmoid", "special_expit", "special_ndtr", "softmax"), "probabilities"),
    **dict.fromkeys(("log_softmax", "log_sigmoid", "log"), "log_probabilities"),
    **dict.fromkeys(("exp", "tanh", "erf", "clamp", "clip", "div", "truediv", "numpy", "array", "gt", "ge"), "unknown"),
}


class Reading(NamedTuple):
    """Scores and labels in the form that the metrics of `task` take."""

    task: str
    scores: Tensor
    labels: Tensor


class LastLayers(TorchFunctionMode):
    """Records the result of the last linear layer, the last sigmoid and so on, with the latest first."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Returns, Any] = {}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if kind := _MADE_BY.get(function.__name__.strip("_")):
            self._results.pop(kind, None)
            self._results = {kind: result, **self._results}
        return result

    def returns(self, scores: Tensor, first_format: int) -> Returns:
        """Which kind of layer made these scores. Their range alone proves nothing: small logits lie from 0 to 1 too."""
        last = scores[-1].flatten()[:64].cpu()
        for kind, result in self._results.items():
            if kind != "unknown" and torch.isin(last, torch.atleast_1d(result)[-1:].float().cpu()).all():
                return kind
        is_linear = next(iter(self._results), None) == "logits"
        if (is_linear and ("probabilities" not in self._results or first_format < 3)) or scores.max() <= 0:
            return "logits"
        is_own_softmax = scores.ndim > 1 and (scores.sum(1) - 1).abs().max() < 0.01
        return "probabilities" if is_own_softmax or first_format < 3 else "unknown"  # a stored run is not asked


def are_bounded(scores: Tensor) -> bool:
    """Whether they could be probabilities or their logarithms."""
    return bool(scores.numel() and scores.max() <= 1 and (scores.min() >= 0 or scores.max() <= 0))


def check_returns(returns: Returns, scores: Tensor, line: str = "model.returns") -> None:
    """Ask where nobody knows what the scores are, or they cannot be what was declared."""
    if returns == "unknown":
        raise InputError(
            "The model's outputs all lie from 0 to 1, and come straight from no linear layer, sigmoid or softmax. Say "
            f'what they are: {line} = "probabilities" or "logits".'
        )
    low, high = float(scores.min()), float(scores.max())
    if (returns == "probabilities" and (low < 0 or high > 1.001)) or (returns == "log_probabilities" and high > 0.001):
        raise InputError(f'{line} = "{returns}", but the outputs run from {low:.3g} to {high:.3g}. Give "logits".')


def as_logits(scores: Tensor, returns: Returns | None, each: bool) -> Tensor:
    """For a softmax over the classes; or with `each`, for a sigmoid of each score, whose target is then 0 or 1."""
    if returns == "log_probabilities" and each:
        scores = scores.exp()
    elif returns != "probabilities":
        return scores
    tiny = torch.finfo(scores.dtype).tiny
    return scores.clamp(min=tiny).log() - ((1 - scores).clamp(min=tiny).log() if each else 0)
