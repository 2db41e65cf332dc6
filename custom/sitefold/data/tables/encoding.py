"""From raw columns to a model's inputs, as the sites have agreed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from sitefold.config.reading import shown
from sitefold.data.base import Request, ResidentSamples
from sitefold.data.names import counted, some_of
from sitefold.data.tables.centring import centre_of
from sitefold.data.tables.columns import Column, blocks, side_by_side
from sitefold.errors import InputError
from sitefold.protocol.summaries import Feature, Features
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
    remarks: dict[str, list[str]] = {}
    columns = {feature.name: _checked(column_for(feature), feature, remarks) for feature in others + texts}
    numbers = _numbers([columns[feature.name] for feature in others], others, len(labels))
    ones, start = np.empty((len(texts), len(labels)), np.int32), 0
    for row, feature in zip(ones, texts, strict=True):
        place_of = {category: start + place for place, category in enumerate(feature.categories)}
        of_levels = [place_of.get(level, places) for level in columns[feature.name].levels]
        row[:] = np.array([*of_levels, start + len(place_of) if feature.gaps else places])[columns[feature.name].values]
        start += feature.width
    inputs = (torch.from_numpy(numbers), torch.from_numpy(ones.T.copy()))
    notes = [f"{what}: {some_of(found, 12)}." for what, found in remarks.items()]
    centre = torch.tensor([c for one in others + texts for c in centre_of(agreed, one)]) if agreed.shares else None
    return EncodedRows(labels, torch.arange(len(labels)), inputs, places=places, centre=centre), notes


def are_far(column: Column, feature: Feature) -> NDArray[np.bool_]:
    """The rows whose numbers are cut. An empty array if there are none."""
    reach = FURTHEST * (feature.deviation or np.inf)
    has_some = any(abs(end - feature.mean) > reach for end in column.ends)
    return np.abs(column.values[: None if has_some else 0] - feature.mean) > reach


def _checked(column: Column, feature: Feature, remarks: dict[str, list[str]]) -> Column:
    def remark(what: str, rows: NDArray[np.bool_], detail: str = "") -> None:
        if count := int(np.count_nonzero(rows)):
            remarks.setdefault(what, []).append(f"{column.name!r} ({counted(count, 'row')}{detail})")

    if column.fault:
        raise InputError(column.fault)
    if not feature.gaps:
        remark("Missing values that are filled in, with too few in training for a flag", column.missing())
    if unknown := sorted(set(column.levels).difference(feature.categories)):
        rows = np.append(pl.Series(column.levels).is_in(unknown), False)[column.values]
        what = 'Categories that are rare or unseen in training, and count as "other"'
        remark(what, rows, f": {some_of(list(map(shown, unknown)), 3)}")
    if feature.kind == "flags":
        remark("Values other than the 0 and 1 of training", np.abs(column.values * (column.values - 1)) > 0)
    if feature.kind == "numbers":
        remark(f"Values that are cut to {FURTHEST:.0f} deviations from the mean", are_far(column, feature))
    return column


def _numbers(columns: list[Column], features: list[Feature], count: int) -> NDArray[np.float32]:
    """Standardised, or on a log scale where no deviation is known; each with its flag for a missing value, if any."""
    means, deviations = np.array([(one.mean, one.deviation) for one in features]).reshape(-1, 2).T[..., None]
    is_log, has_flag = deviations[:, 0] == 0, np.array([one.gaps for one in features], np.bool_)
    places = np.arange(len(features)) + has_flag.cumsum() - has_flag
    numbers = np.empty((count, len(features) + has_flag.sum()), np.float32)

    def fill(rows: slice) -> None:
        values = np.array([column.values[rows] for column in columns])
        values -= means
        logs = np.sign(values[is_log]) * np.log2(1 + np.abs(values[is_log]))  # 0 and 1 stay as they are
        values /= np.where(deviations, deviations, 1)
        scaled = values.clip(-FURTHEST, FURTHEST, out=values).astype(np.float32)
        scaled[is_log], missing = logs, np.isnan(scaled)
        scaled.view(np.int32)[:] *= ~missing  # NaN becomes 0, several times faster than by a mask
        block = np.empty(numbers[rows].T.shape, np.float32)
        block[places], block[places[has_flag] + 1] = scaled, missing[has_flag]
        numbers[rows] = block.T

    side_by_side(fill, blocks(count, max(64, 2**18 // len(columns))) if columns else [])
    return numbers
