"""The built-in values of `federation.strategy`. Each is the file of that name in `sitefold/algorithms/`.

What one cannot work with is listed here, so that it is refused before torch is imported.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sitefold.config.schema import Settings

Refusals = dict[str, Callable[["Settings"], object]]  # a reason with its cure, and when it applies

_SCAFFOLD: Refusals = {
    "needs plain SGD and the rate of every step, and train.script takes its own steps. "
    'Use the built-in trainer, or "fedprox"': lambda job: job.train.script,
    'needs train.optimizer = "sgd": it reads the mean gradient off the change in weights, which an adaptive '
    "optimizer rescales": lambda job: job.train.optimizer != "sgd",
    "cannot keep the optimizer: momentum from the last round would be read as this round's gradient. "
    "Remove train.keep_optimizer": lambda job: job.train.keep_optimizer,
    "cannot be compressed: its control variates are as large as the model and must arrive exactly, so little "
    'would be saved. Use compression = "none"': lambda job: job.federation.compression != "none",
    "cannot be capped: a bad site would still steer every other through its control variate. "
    "Remove federation.max_update_norm": lambda job: job.federation.max_update_norm,
}
_MEDIAN: Refusals = {
    'cannot take compression = "topk": most entries of each update are zero, so nearly every median would be. '
    'Use "int8"': lambda job: job.federation.compression == "topk",
    "counts each site once, so federation.weighting would do nothing. Remove it": lambda job: (
        job.federation.weighting != "samples"
    ),
}

ALGORITHMS: dict[str, Refusals] = {
    "fedavg": {},
    "fedprox": {},
    "fedopt": {},
    "scaffold": _SCAFFOLD,
    "median": _MEDIAN,
}
