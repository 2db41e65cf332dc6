"""A linear classifier on fixed wavelet features, which suits DP-SGD (Tramèr and Boneh, arXiv 2011.11660)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sitefold.errors import InputError

_ANGLES = 8


def _wavelets(width: float, radius: int) -> Tensor:
    """Morlet's, for each angle: the real parts, then the imaginary ones."""
    y, x = torch.meshgrid(2 * [torch.arange(-radius, radius + 1.0)], indexing="ij")
    angles = torch.arange(_ANGLES).view(-1, 1, 1, 1) * math.pi / _ANGLES
    across, along = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    window = torch.exp(-(across**2 + (along / 2) ** 2) / (2 * width**2))
    window /= window.sum((2, 3), keepdim=True)
    wave = torch.exp(1j * across * 0.6 * math.pi / width)
    wavelets = window * (wave - (window * wave).sum((2, 3), keepdim=True))  # so that a flat patch gives zero
    return torch.cat([wavelets.real, wavelets.imag])


class Scattering(nn.Module):
    """Two orders of a scattering transform (Bruna and Mallat, 2013), on a grid of a quarter of the image's side."""

    fine: Tensor
    coarse: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("fine", _wavelets(0.8, 3), persistent=False)
        self.register_buffer("coarse", _wavelets(1.6, 5), persistent=False)
        self.head = nn.Linear((1 + _ANGLES) ** 2 * 7 * 7, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != (1, 28, 28):
            raise InputError('scattering takes 1×28×28 images. Use data.name = "mnist", or another model.name.')
        first = torch.cat([images, _strength(images, self.fine, 1)], 1)
        second = _strength(first.reshape(-1, 1, 28, 28), self.coarse, 2).reshape(len(images), -1, 14, 14)
        pooled = [functional.avg_pool2d(first, 6, 4, 1), functional.avg_pool2d(second, 3, 2, 1)]
        return self.head(functional.group_norm(torch.cat(pooled, 1), 27).flatten(1))


def _strength(maps: Tensor, wavelets: Tensor, stride: int) -> Tensor:
    maps = maps.to(memory_format=torch.channels_last)  # far quicker for one channel
    real, imaginary = functional.conv2d(maps, wavelets, None, stride, wavelets.shape[-1] // 2).square_().chunk(2, 1)
    return (real + imaginary).sqrt_()
