"""A matrix's strongest singular directions, as small whole numbers. `sparse_codec.py` decides how many are sent.

Training moves a layer mostly in a few directions, as PowerSGD (Vogels et al., 2019) uses. One of them changes all of a
matrix's entries, and costs only a row and a column.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sitefold.errors import BadUpdate

BITS_A_NUMBER = 2.2  # Huffman's code of a normal number, rounded to whole deviations
_SHORTEST, _LONGEST = 8, 2048  # a tile's sides. The time for each weight grows with them


def tiles(tensor: Tensor) -> list[Tensor]:
    """Views that cover a contiguous tensor as matrices, none higher than wide. A vector or a thin matrix has none."""
    if tensor.ndim < 2 or min((matrix := tensor.flatten(1)).shape) < _SHORTEST:
        return []
    down, across = (math.ceil(side / _LONGEST) for side in matrix.shape)
    found = (tile for rows in matrix.tensor_split(down) for tile in rows.tensor_split(across, 1))
    return [tile.T if tile.shape[0] > tile.shape[1] else tile for tile in found]


def strongest_directions(tile: Tensor, bits: float) -> tuple[Tensor, Tensor]:
    """Left singular vectors and their values: twice as many as `bits` for each weight pay for, as tiles compete."""
    count = min(len(tile) // 2, 4 + int(2 * bits * tile.numel() / sum(tile.shape) / BITS_A_NUMBER))
    if not tile.isfinite().all():  # its entries will carry the NaN
        return torch.empty(len(tile), 0), torch.empty(0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # In fp64, so that the rounded factors do not depend on the number of threads.
        vectors, values, _ = torch.svd_lowrank(tile.double(), count, niter=4)
    is_real = values > values[0] * 1e-6
    return vectors[:, is_real], values[is_real]


class Factors(NamedTuple):
    """A tile as `unit * left @ diag(steps) @ right`."""

    unit: float
    steps: Tensor  # uint8
    left: Tensor  # int8
    right: Tensor  # int8

    @classmethod
    def of(cls, tile: Tensor, vectors: Tensor) -> "Factors":
        """Round each direction to its deviation. The right factor is fitted to the left one as it was rounded."""
        left = (vectors * math.sqrt(len(tile))).round()
        right = torch.linalg.solve(left.T @ left + torch.eye(left.shape[1]), left.T @ tile.double())
        deviations = right.square().mean(1).sqrt()
        unit = float((deviations.max() / 254).float().clamp(min=torch.finfo(torch.float32).tiny))
        steps = (deviations / unit).ceil().clamp(min=1)
        right = (right / (unit * steps[:, None])).round()
        return cls(unit, steps.to(torch.uint8), left.to(torch.int8), right.to(torch.int8))

    def product(self) -> Tensor:
        """The sums are of whole numbers, and so exact: every processor gets the same bits, as the hashes require."""
        return ((self.left.double() * self.steps) @ self.right.double()).mul_(self.unit).float()


def to_sections(factors: Sequence[Factors | None]) -> list[bytes]:
    """Each tile's rank, then the units and steps of those that have one; and apart, all their factors."""
    ranks = np.array([len(one.steps) if one else 0 for one in factors], "<u2")
    sent = [one for one in factors if one]
    units, steps = np.array([one.unit for one in sent], "<f4"), (one.steps.numpy().tobytes() for one in sent)
    numbers = (side.numpy().tobytes() for one in sent for side in (one.left, one.right))
    return [b"".join([ranks.tobytes(), units.tobytes(), *steps]), b"".join(numbers)]


def from_sections(data: NDArray[np.uint8], shapes: Sequence[torch.Size]) -> tuple[list[Factors | None], NDArray]:
    """Undo `to_sections`, for tiles of these shapes. Also returns the data that follows."""

    def take(count: int, dtype: str) -> Tensor:
        nonlocal data
        if len(data) < (length := count * np.dtype(dtype).itemsize):
            raise BadUpdate("its low-rank factors do not fit this model")
        taken, data = data[:length], data[length:]
        return torch.from_numpy(taken.copy().view(dtype))

    ranks = take(len(shapes), "<u2").tolist()
    if any(rank > shape[0] // 2 for rank, shape in zip(ranks, shapes, strict=True)):
        raise BadUpdate("its low-rank factors do not fit this model")
    sent = [(place, rank) for place, rank in enumerate(ranks) if rank]
    units, steps = take(len(sent), "<f4").tolist(), [take(rank, "u1") for _, rank in sent]
    factors: list[Factors | None] = [None] * len(shapes)
    for (place, rank), unit, own_steps in zip(sent, units, steps, strict=True):
        left, right = (take(rank * side, "i1") for side in shapes[place])
        factors[place] = Factors(unit, own_steps, left.view(-1, rank), right.view(rank, -1))
    return factors, data
