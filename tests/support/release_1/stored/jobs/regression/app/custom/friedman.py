"""Friedman's first regression problem (1991): a smooth function of five inputs, with noise."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load(path: Path | None, train: bool) -> TensorDataset:
    """Generated here. Your own would read this site's `data.path`."""
    generator = torch.Generator().manual_seed(int(train))
    inputs = torch.rand(4000 if train else 1000, 5, generator=generator)
    a, b, c, d, e = inputs.T
    targets = 10 * torch.sin(torch.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return TensorDataset(2 * inputs - 1, targets + 0.5 * torch.randn(len(inputs), generator=generator))


def build(num_classes: int) -> nn.Module:
    """For labels that are floats, `num_classes` is their width."""
    return nn.Sequential(nn.Linear(5, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, num_classes))


def loss(outputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.huber_loss(outputs, labels)


def metrics(outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """A value for each sample. Sitefold averages them over all sites' test data."""
    error = (outputs - labels).abs()
    return {"mean_absolute_error": error, "within_one": error < 1}
