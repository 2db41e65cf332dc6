"""Whether a user's loss or metric changes with how a batch is cut.

An untrained model scores all samples alike, which hides any weighting. So the user's functions also get made-up
outputs, and in a model's own loss the divisors of torch's class losses are watched.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sitefold.data.sample_seeds import seed_globals
from sitefold.errors import SitefoldError
from sitefold.metrics.score import Score, finite
from sitefold.tasks.base import Forward, Task
from sitefold.tensors import Batch

_EXACT = 1e-4
_DIVISORS = ""  # no metric's name


def depending_on_the_cut(task: Task, forward: Forward, batch: Batch, rounding: float) -> list[str]:
    """The sums, by name, whose mean over the batch's pieces is not that of the whole."""
    varying: list[str] = []
    for call, whole, tolerance in _trials(task, forward, batch, rounding):
        first, again = (_figures(task, call, [whole], seed) for seed in (0, 1))
        # Pairs show most. Code that cannot take them, such as an AUC, may take two mixed halves.
        cut = _figures(task, call, whole.split(2 if len(whole) > 2 else 1), 0)
        cut = cut or _figures(task, call, [whole.rows(slice(start, None, 2)) for start in (0, 1)], 0)
        varying += [
            name or "loss"
            for name, value in (first if cut else {}).items()
            # One that draws random numbers cannot be judged.
            if _close(value, again.get(name), 1e-6) and not _close(value, cut.get(name), tolerance if name else _EXACT)
        ]
    return list(dict.fromkeys(varying))


def _trials(task: Task, forward: Forward, batch: Batch, rounding: float) -> Iterator[tuple[Forward, Batch, float]]:
    outputs = task.outputs(forward, batch)
    parts = list(
        outputs.values() if type(outputs) is dict else outputs if type(outputs) in (tuple, list) else [outputs]
    )
    if not all(isinstance(part, Tensor) and part.shape[:1] == (len(batch),) for part in parts):
        yield forward, batch, rounding
        return

    def rebuilt(*given: Tensor) -> Any:
        if isinstance(outputs, Tensor):
            return given[0]
        return dict(zip(outputs, given, strict=True)) if type(outputs) is dict else type(outputs)(given)

    seed_globals(0)
    real = [part.float() if part.is_floating_point() else part for part in parts]
    for given in (real, list(map(_made_up, real))):
        yield rebuilt, Batch.of(given, batch.labels), _EXACT


def _made_up(real: Tensor) -> Tensor:
    """From 0 to 1 where the real ones could be probabilities."""
    if not real.is_floating_point() or not real.numel():
        return real
    return (torch.rand if real.min() >= 0 else torch.randn)(real.shape).to(real.device)


def _figures(task: Task, forward: Forward, pieces: list[Batch], seed: int) -> dict[str, float | None]:
    """Empty where the user's code raises: `Task.examine` has shown that it takes a real, whole batch."""
    seed_globals(seed)
    scores, divisors = [], _Divisors()

    def watched(*inputs: Tensor, **named: Tensor) -> Any:
        with divisors:
            return forward(*inputs, **named)

    try:
        for piece in filter(len, pieces):
            divisors.samples = len(piece)
            scores.append(task.score(watched, piece).as_score(len(piece)))
    except SitefoldError:
        raise
    except Exception:
        return {}
    total = Score.total(scores)
    figures = {name: value for name, value in (total.figures() or {}).items() if name in total.sums}
    return figures | ({_DIVISORS: finite(divisors.spread)} if task.weighs_samples else {})


class _Divisors(TorchFunctionMode):
    """`spread` is the same for every cut only if each mean divides by a fixed multiple of the samples."""

    samples, spread = 0, 0.0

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
