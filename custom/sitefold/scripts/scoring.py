"""A script's own scoring, `evaluate=`, and the built-in metrics that it may hand over."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sitefold.data.resident import ResidentSamples
from sitefold.errors import InputError
from sitefold.evaluate import Evaluation, evaluate
from sitefold.metrics.catalog import NOT_METRICS, metric_named
from sitefold.metrics.score import MOST_SAMPLES, Score
from sitefold.ranks import Ranks
from sitefold.settings.schema import Model
from sitefold.tasks.catalog import choose_task

_TASKS = ("classify", "multilabel", "regress", "segment", "survival")
_FORM = 'Return a dict such as {"samples": len(test), "dice": 0.8}'
_AT_ONCE = 256


class Metrics:
    """Sitefold's own metrics of a task, which the server can pool over sites. Return it among `evaluate=`'s values.

    Each test sample is given to `update` once, on any rank; or all of them are, on every rank.
    """

    def __init__(self, task: str = "classify") -> None:
        if task not in _TASKS:
            raise InputError(f"sitefold.Metrics has no task {task!r}. It has {', '.join(_TASKS)}.")
        self._task = task
        self._batches: list[tuple[Tensor, Tensor]] = []

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        """A batch's logits, or a regression's values. For two classes, one logit a sample will do."""
        outputs, labels = torch.as_tensor(outputs).detach().float().cpu(), torch.as_tensor(labels).detach().cpu()
        if outputs.shape[:1] != labels.shape[:1] or not outputs.ndim:
            raise InputError(
                f"Metrics.update got outputs of shape {list(outputs.shape)}, and labels of {list(labels.shape)}."
            )
        if self._task == "classify" and outputs.shape[1:] in ((), (1,)):
            outputs, labels = torch.stack([-outputs.flatten(), outputs.flatten()], 1) / 2, labels.flatten().long()
        is_classes = self._task in ("classify", "segment") and not labels.is_floating_point()
        self._batches.append((outputs.clone(), labels.long().clone() if is_classes else labels.float().clone()))


def _pooled(metrics: Metrics | None, samples: int, ranks: Ranks, best_by: str | None, details: bool) -> Evaluation:
    """Collective. Only rank 0 is sure to have `metrics`."""
    everyone = ranks.gather(metrics._batches if metrics else [])
    counts = [sum(len(labels) for _, labels in batches) for batches in everyone]
    if samples not in (sum(counts), counts[0]):
        raise InputError(
            f"sitefold.Metrics saw {' + '.join(map(str, counts))} samples, and evaluate= says {samples}. Give it each "
            "once. A DistributedSampler repeats some: use sampler=range(rank, len(test), ranks)."
        )
    found = None
    if ranks.first and metrics:
        batches = everyone[0] if counts[0] == samples else [batch for some in everyone for batch in some]
        outputs, labels = map(torch.cat, zip(*batches, strict=True))
        task = choose_task(Model.model_validate({"task": metrics._task, "best_by": best_by}), labels)
        task.check_labels(outputs, labels, int(labels.max()) + 1 if metrics._task == "classify" else None)
        scored = ResidentSamples.of((outputs,), labels)
        found = evaluate(nn.Identity(), lambda given: given, task, scored, Ranks(), _AT_ONCE, details)
    return ranks.broadcast(found) or Evaluation(Score())


def from_figures(returned: Any, ranks: Ranks, best_by: str | None, details: bool) -> tuple[Evaluation, bool]:
    """Collective. What `evaluate=` returned on rank 0, and whether the other ranks that returned any agree."""
    if not isinstance(returned, Mapping) and (ranks.first or returned is not None):
        raise InputError(f"evaluate= returned a {type(returned).__name__}. {_FORM}.")
    handed = [value for value in (returned or {}).values() if isinstance(value, Metrics)]
    if len(handed) > 1:
        raise InputError("evaluate= returned several sitefold.Metrics, whose names would clash. Return one.")
    own = {
        str(name): _number(name, value) for name, value in (returned or {}).items() if not isinstance(value, Metrics)
    }
    figures, *others = ranks.gather(own)
    agree = all(_close(value, figures.get(name, value)) for other in others for name, value in other.items())
    samples = figures.pop("samples", math.nan)
    if not (0 <= samples <= MOST_SAMPLES and samples == int(samples)):
        raise InputError(f"evaluate= must give `samples`, the size of the whole site's test data. {_FORM}.")
    if not samples:
        return Evaluation(Score()), agree
    found = Evaluation(Score(samples=int(samples)))
    if ranks.broadcast(bool(handed)):
        found = _pooled(next(iter(handed), None), int(samples), ranks, best_by, details)
    for name, value in figures.items():
        _put(found.score, name, value)
    return found, agree


def _put(score: Score, name: str, value: float) -> None:
    if name in NOT_METRICS:
        raise InputError(f"evaluate= returns {name!r}, which Sitefold reports itself. Rename it.")
    if metric_named(name).percent and value > 1 + 1e-6:
        raise InputError(
            f"evaluate= gives {name} as {value:.4g}, and Sitefold takes it as a share of 1. Divide it by 100."
        )
    for part in (score.sums, score.weights, score.states, score.site_figures):
        part.pop(name, None)
    (score.site_figures if math.isfinite(value) else score.sums)[name] = value  # the server warns of such a sum


def _number(name: Any, value: Any) -> float:
    try:
        if not isinstance(value, str):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"evaluate= gives {name!r} as a {type(value).__name__}. Give one number for each name.")


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-6) or (math.isnan(first) and math.isnan(second))
