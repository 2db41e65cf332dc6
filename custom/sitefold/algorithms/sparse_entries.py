"""The largest entries of a vector, in a form that Huffman's code takes to about nine bits each.

It follows SparseLoCo (Sarfi et al., 2025), with one threshold for all tensors. A value is its sign and its octave above
that threshold, which take about two bits. A position is the gap from the last one. It goes a piece at a time, and
neither sorts nor copies the whole vector.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sitefold.algorithms.codecs import Reader
from sitefold.errors import BadUpdate

_PIECE = 2**20
_GRADES, _GRADES_AN_OCTAVE = 2**15, 2**7  # a magnitude's grade is its float's exponent and next seven bits
_OCTAVES = 12
_SKIP = 255  # a gap of this length has no entry at its end, so that longer ones take several bytes
_HEADER = np.dtype([("count", "<u8"), ("levels", "<f4", _OCTAVES)])


def bits_for(count: ArrayLike, size: int) -> NDArray[np.float64]:
    """About what this many of a vector's entries cost, once coded."""
    return np.multiply(count, np.log2(np.e * max(size, 1) / np.maximum(count, 1)) + 1.5)


def most_bytes(count: int, size: int) -> int:
    """The longest that the sections of this many entries can be."""
    return _HEADER.itemsize + 2 * count + size // _SKIP


def count_above(parts: Sequence[Tensor], magnitudes: Tensor) -> NDArray[np.int64]:
    """How many entries are larger than each of these magnitudes, to within 1% of it."""
    return _counts_above(parts)[_grades(magnitudes.float().numpy())]


def to_sections(parts: Sequence[Tensor], most: int) -> list[bytes]:
    """The `most` largest entries: a header, then a byte for each value, and one for each gap."""
    positions, values = _largest(parts, most)
    codes, levels = _quantise(values)
    return [np.array((len(values), levels), _HEADER).tobytes(), codes.tobytes(), _gaps(positions).tobytes()]


def from_sections(data: NDArray[np.uint8], most: int, size: int) -> Reader:
    """Undo `to_sections`, for a vector of this size."""
    if len(data) < _HEADER.itemsize:
        raise BadUpdate("its sparse entries have no header")
    header, body = data[: _HEADER.itemsize].view(_HEADER)[0], data[_HEADER.itemsize :]
    if (count := int(header["count"])) > most:
        raise BadUpdate(f"it has {count} sparse entries, and the job allows {most}")
    codes, gaps = body[:count], body[count:]
    positions = (np.minimum(gaps, _SKIP - 1) + 1).cumsum(dtype=np.int64)[gaps != _SKIP] - 1
    if len(positions) != count or (count and (positions[-1] >= size or codes.max() >= 2 * _OCTAVES)):
        raise BadUpdate("its sparse entries do not fit this model")
    signed = np.concatenate([header["levels"], -header["levels"]])

    def read(start: int, stop: int) -> Tensor:
        own, dense = slice(*positions.searchsorted([start, stop])), torch.zeros(stop - start, dtype=torch.float32)
        dense.numpy()[positions[own] - start] = signed[codes[own]]
        return dense

    return read


def _counts_above(parts: Sequence[Tensor]) -> NDArray[np.int64]:
    """For each grade, how many entries have a higher one."""
    counts = np.zeros(_GRADES, np.int64)
    for piece in _pieces(parts):
        counts += np.bincount(_grades(piece), minlength=_GRADES)
    return counts[::-1].cumsum()[::-1] - counts


def _largest(parts: Sequence[Tensor], most: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The positions and values of the `most` highest grades. Of equals it takes the first, and it takes no zero."""
    above = _counts_above(parts)
    lowest = max(1, int(np.argmax(above <= most)))
    room, offset = most - int(above[lowest]), 0
    positions, values = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
    for piece in _pieces(parts):
        chosen = np.flatnonzero((grades := _grades(piece)) >= lowest)
        ties = np.flatnonzero(grades[chosen] == lowest)
        chosen = np.delete(chosen, ties[room:])
        positions.append(chosen + offset)
        values.append(piece[chosen])
        room, offset = max(0, room - len(ties)), offset + len(piece)
    return np.concatenate(positions), np.concatenate(values)


def _pieces(parts: Sequence[Tensor]) -> Iterator[NDArray[np.float32]]:
    return (piece.float().numpy() for part in parts for piece in part.reshape(-1).split(_PIECE))


def _grades(values: NDArray[np.float32]) -> NDArray[np.int32]:
    """Whole numbers in the order of the magnitudes, to within 1%. Infinity and NaN have the highest."""
    return (values.view(np.int32) >> 16) & (_GRADES - 1)


def _quantise(values: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Each value's code, and each octave's mean magnitude. A NaN lives on in its octave's mean."""
    grades = _grades(values)
    # From the smallest value up, unless the largest would then be out of reach.
    first = max(grades.min(initial=_GRADES), grades.max(initial=0) + 1 - _OCTAVES * _GRADES_AN_OCTAVE)
    octaves = np.maximum(grades - first, 0) // _GRADES_AN_OCTAVE
    levels = np.bincount(octaves, np.abs(values), _OCTAVES) / np.bincount(octaves, minlength=_OCTAVES).clip(min=1)
    return (octaves + _OCTAVES * np.signbit(values)).astype(np.uint8), levels


def _gaps(positions: NDArray[np.int64]) -> NDArray[np.uint8]:
    skips, rest = np.divmod(np.diff(positions, prepend=-1) - 1, _SKIP)
    gaps = np.full(len(rest) + skips.sum(), _SKIP, np.uint8)
    gaps[(skips + 1).cumsum() - 1] = rest
    return gaps
