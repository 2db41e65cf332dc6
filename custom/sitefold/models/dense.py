"""Models for rows of numbers. Any other sample is flattened to one."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

_WIDTHS = (64, 64)


class Linear(nn.Linear):
    """Logistic, linear or Cox regression, as the task decides."""

    def forward(self, samples: Tensor) -> Tensor:
        return super().forward(samples.reshape(len(samples), -1))


class Mlp(nn.Module):
    def __init__(self, sizes: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())))
        self.head = nn.Linear(sizes[-1], outputs)

    def forward(self, samples: Tensor) -> Tensor:
        return self.head(self.body(samples.reshape(len(samples), -1)))


def linear(shape: Sequence[int], widths: Sequence[int] | None, outputs: int) -> nn.Module:
    return Linear(math.prod(shape), outputs)


def mlp(shape: Sequence[int], widths: Sequence[int] | None, outputs: int) -> nn.Module:
    return Mlp([math.prod(shape), *(widths or _WIDTHS)], outputs)
