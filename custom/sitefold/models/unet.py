"""U-Net (Ronneberger et al., arXiv 1505.04597), for images of any size."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sitefold.errors import InputError

_WIDTHS = (16, 32, 64, 128)
_GROUPS = 4


class UNet(nn.Module):
    def __init__(self, channels: int, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([channels, *widths]))
        self.up = nn.ModuleList(_block(below + width, width) for below, width in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for block in self.down:
            levels.append(block(functional.max_pool2d(levels[-1], 2, ceil_mode=True) if levels else images))
        features = levels.pop()
        for block, across in zip(self.up, reversed(levels), strict=True):
            features = block(torch.cat([functional.interpolate(features, across.shape[2:]), across], 1))
        return self.head(features)


def _block(inputs: int, width: int) -> nn.Sequential:
    """Not BatchNorm: its statistics would differ from site to site, and with how ranks cut a batch."""
    layers: list[nn.Module] = []
    for channels in (inputs, width):
        norm = nn.GroupNorm(math.gcd(width, _GROUPS) if width > _GROUPS else 1, width)
        layers += nn.Conv2d(channels, width, 3, padding=1, bias=False), norm, nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


def unet(shape: Sequence[int], widths: Sequence[int] | None, outputs: int) -> nn.Module:
    if len(shape) != 3:
        raise InputError(f"unet takes images as [channels, height, width], and a sample's shape is {list(shape)}.")
    return UNet(shape[0], widths or _WIDTHS, outputs)
