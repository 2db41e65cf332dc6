"""The check that a user's loss or metric is a mean over samples: the same on a whole batch and on its pairs.

An untrained model scores all samples alike, which hides any weighting. So the user's functions also get random
outputs, and in a model's own loss the divisors of torch's class losses are compared.
"""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from sitefold.data.sample_seeds import seed_globals
from sitefold.errors import InputError
from sitefold.metrics.score import Score
from sitefold.tasks.base import Forward, Task
from sitefold.tensors import Batch

_EXACT = 1e-4


def depending_on_the_cut(task: Task, forward: Forward, batch: Batch, rounding: float) -> list[str]:
    """The names of the loss and metrics whose mean over the batch's pairs is not that of the whole."""
    outputs = None if task.loss_name == "own" else task.outputs(forward, batch)
    if not all(isinstance(part, Tensor) and part.shape[:1] == (len(batch),) for part in tree_leaves(outputs)):
        return _varying(task, forward, batch, rounding)

    def varying_with(given: Any) -> list[str]:
        numbered = Batch.of([torch.arange(len(batch))], batch.labels)
        return _varying(task, lambda rows: tree_map(lambda part: part[rows], given), numbered, _EXACT)

    found = varying_with(tree_map(lambda part: part.float() if part.is_floating_point() else part, outputs))
    with suppress(Exception):  # code may rightly reject outputs that its model could never give
        found += varying_with(tree_map(_random_like, outputs))
    return found


def _random_like(real: Tensor) -> Tensor:
    draw = torch.rand if (real >= 0).all() else torch.randn
    return draw(real.shape).to(real.device) if real.is_floating_point() else real


def _varying(task: Task, forward: Forward, batch: Batch, tolerance: float) -> list[str]:
    def figures(size: int, seed: int) -> dict[str, Any]:
        seed_globals(seed)
        scores, divisors = [], _Divisors()
        for piece in batch.split(size):
            divisors.samples = len(piece)
            scores.append(task.score(partial(divisors.watch, forward), piece)._replace(states={}).as_score(len(piece)))
        return (Score.total(scores).figures() or {}) | {"": divisors.spread if task.weighs_samples else 0.0}

    whole, again = figures(len(batch), 0), figures(len(batch), 1)
    try:
        cut = figures(2 if len(batch) > 2 else 1, 0)
    except Exception as error:
        raise InputError(f"The loss or metrics fail on two samples ({error}). Let them take any number.") from None
    return [
        name or "loss"
        for name, value in whole.items()
        # One that draws random numbers cannot be judged.
        if _close(value, again.get(name), 1e-6) and not _close(value, cut.get(name), tolerance if name else _EXACT)
    ]


class _Divisors(TorchFunctionMode):
    """`spread` is the same for every cut only if each mean divides by a fixed multiple of the samples."""

    samples, spread = 0, 0.0

    def watch(self, forward: Forward, *inputs: Tensor, **named: Tensor) -> Any:
        with self:
            return forward(*inputs, **named)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_mean = function in (functional.cross_entropy, functional.nll_loss) and kwargs.get("reduction") == "mean"
        if is_mean and not args[1].is_floating_point():
            counted, weights = args[1][args[1] != kwargs["ignore_index"]], kwargs["weight"]
            divisor = counted.numel() if weights is None else float(weights[counted].sum())
            self.spread += self.samples**2 / divisor if divisor else math.inf
        return function(*args, **kwargs)


def _close(first: float | None, second: float | None, tolerance: float) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-6)
