"""The coordinate-wise median (Yin et al., 2018), which a minority of sites cannot move far."""

import torch
from torch import Tensor

from sitefold.algorithms.base import Algorithm, step_type
from sitefold.algorithms.fedavg import FedAvg

STACKED_ELEMENTS = 2**24


class Median(FedAvg):
    """Adds the median of the updates. Each site counts once: a site could claim any number of samples."""

    def step(self, key: str, weight: Tensor) -> Tensor:
        sites, size = len(self.updates), weight.numel()
        median = torch.empty(size, dtype=step_type(weight))
        # Each slice reads every site's tensor again, so slices are as wide as one tensor's worth of memory allows.
        width = max(size, STACKED_ELEMENTS) // sites + 1
        for start in range(0, size, width):
            part = median[start : start + width]
            stack = part.new_empty(sites, len(part))
            for row, update in zip(stack, self.updates, strict=True):
                row.copy_(update.delta[key].reshape(-1)[start : start + width])
            stack.numpy().sort(axis=0)  # in place; torch.sort would add a copy and int64 indices
            # Halving first keeps two huge values from overflowing.
            torch.add(stack[(sites - 1) // 2] / 2, stack[sites // 2], alpha=0.5, out=part)
        return median.view(weight.shape)


ALGORITHM = Algorithm(lambda parameters, _: Median(parameters), averages=False, fewest_sites=3)
