"""Models for rows of numbers. Any other sample is flattened to one."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

_WIDTHS = (64, 64)


class Linear(nn.Linear):
    """Logistic, linear or Cox regression, as the task decides."""

    def forward(self, samples: Tensor) -> Tensor:
        return super().forward(samples.reshape(len(samples), -1))


class Mlp(nn.Module):
    """With a `shortcut` the head also sees the inputs and a 1, times that gain.

    It is then a linear model plus hidden units, and the gain lets weight decay act far more on those.
    """

    def __init__(self, sizes: Sequence[int], outputs: int, shortcut: float = 0) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.body = nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())))
        self.head = nn.Linear(sizes[-1] + (sizes[0] + 1) * bool(shortcut), outputs)
        if shortcut:
            nn.init.zeros_(self.head.weight[:, sizes[-1] :])
            for layer in self.body[::2]:  # torch's smaller first weights would decay before they learn
                nn.init.kaiming_uniform_(layer.weight)

    def forward(self, samples: Tensor) -> Tensor:
        hidden = self.body(rows := samples.reshape(len(samples), -1))
        if self.shortcut:
            hidden = torch.cat([hidden, self.shortcut * nn.functional.pad(rows, (0, 1), value=1)], 1)
        return self.head(hidden)


def linear(shape: Sequence[int], widths: Sequence[int] | None, outputs: int) -> nn.Module:
    return Linear(math.prod(shape), outputs)


def mlp(shape: Sequence[int], widths: Sequence[int] | None, outputs: int, shortcut: float = 0) -> nn.Module:
    return Mlp([math.prod(shape), *(widths or _WIDTHS)], outputs, shortcut)
