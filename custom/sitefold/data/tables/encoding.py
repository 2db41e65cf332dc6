"""From raw columns to a model's inputs, as the sites have agreed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sitefold.data.base import Request
from sitefold.data.names import counted, some_of
from sitefold.data.resident import ResidentSamples
from sitefold.data.tables.centring import centre_of
from sitefold.data.tables.columns import Column
from sitefold.errors import InputError
from sitefold.messages import Feature, Features
from sitefold.settings.limits import shown
from sitefold.tensors import Batch

FURTHEST = 100.0  # deviations. One mistyped value must not wreck a run.


@dataclass(frozen=True, eq=False)
class EncodedRows(ResidentSamples):
    """`inputs` are the numbers, and for each column of categories the place of its 1. Only a batch is spread out."""

    places: int = 0  # that categories take; this number itself stands for none of them
    centre: Tensor | None = None

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        centre = None if self.centre is None else self.centre.to(device)
        for batch in super().batches(requests, device):
            inputs, ones = batch.inputs
            if self.places:
                spread = inputs.new_zeros(len(inputs), self.places + 1).scatter_(1, ones.long(), 1.0)
                inputs = torch.cat([inputs, spread[:, :-1]], 1)
            yield Batch.of((inputs if centre is None else inputs - centre,), batch.labels)


def encode(agreed: Features, column_for: Callable[[Feature], Column], labels: Tensor) -> tuple[EncodedRows, list[str]]:
    """The rows, and what the user should know of them. Numbers come first, then categories."""
    texts = [feature for feature in agreed.columns if feature.width and feature.kind == "text"]
    others = [feature for feature in agreed.columns if feature.width and feature.kind != "text"]
    places = sum(feature.width for feature in texts)
    numbers = np.empty((len(labels), agreed.width - places), np.float32)
    ones = np.empty((len(labels), len(texts)), np.int32)
    remarks, start = _Remarks(), 0
    for first in range(0, len(others), 8):  # filling one column at a time would touch every cache line for each
        block = []
        for feature in others[first : first + 8]:
            column = _checked(column_for(feature), feature, remarks)
            block += [_scaled(column, feature, remarks), *([column.missing()] if feature.gaps else [])]
        numbers[:, start : start + len(block)] = np.array(block, np.float32).T
        start += len(block)
    start = 0
    for index, feature in enumerate(texts):
        own = _places(_checked(column_for(feature), feature, remarks), feature, remarks)
        ones[:, index] = np.where(own < 0, places, start + own)
        start += feature.width
    inputs = (torch.from_numpy(numbers), torch.from_numpy(ones))
    centre = torch.tensor([c for one in others + texts for c in centre_of(agreed, one)]) if agreed.shares else None
    return EncodedRows(labels, torch.arange(len(labels)), inputs, places=places, centre=centre), remarks.lines()


class _Remarks:
    def __init__(self) -> None:
        self._found: dict[str, list[str]] = {}

    def add(self, what: str, column: Column, rows: NDArray[np.bool_], detail: str = "") -> None:
        if count := int(np.count_nonzero(rows)):
            self._found.setdefault(what, []).append(f"{column.name!r} ({counted(count, 'row')}{detail})")

    def lines(self) -> list[str]:
        return [f"{what}: {some_of(columns, 12)}." for what, columns in self._found.items()]


def _checked(column: Column, feature: Feature, remarks: _Remarks) -> Column:
    if column.fault:
        raise InputError(column.fault)
    if not feature.gaps:
        remarks.add("Missing values that are filled in, with too few in training for a flag", column, column.missing())
    return column


def _scaled(column: Column, feature: Feature, remarks: _Remarks) -> NDArray[np.float64]:
    offsets = column.values - feature.mean
    offsets[np.isnan(offsets)] = 0
    if not feature.deviation:
        if feature.kind == "flags":
            remarks.add("Values other than the 0 and 1 of training", column, (offsets != 0) & (offsets != 1))
        return np.sign(offsets) * np.log2(1 + np.abs(offsets))  # 0 and 1 stay as they are
    offsets /= feature.deviation
    far = f"Values that are cut to {FURTHEST:.0f} deviations from the mean, and may be mistyped or in another unit"
    remarks.add(far, column, np.abs(offsets) > FURTHEST)
    return offsets.clip(-FURTHEST, FURTHEST, out=offsets)


def _places(column: Column, feature: Feature, remarks: _Remarks) -> NDArray[np.int64]:
    """Each row's among the feature's own, or -1."""
    place_of = {category: place for place, category in enumerate(feature.categories)}
    if_missing = len(place_of) if feature.gaps else -1
    places = np.array([*(place_of.get(level, -1) for level in column.levels), if_missing])[column.values]
    unknown = some_of([shown(level) for level in column.levels if level not in place_of], 3)
    what = 'Categories that are rare or unseen in training, and count as "other"'
    remarks.add(what, column, (places < 0) & ~column.missing(), f": {unknown}")
    return places
