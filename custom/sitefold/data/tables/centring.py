"""How common each 0/1 input is, so that default training can centre it.

Uncentred, such inputs together act as one huge intercept, which each of several unlike sites fits to itself.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sitefold.data.disclosure import Disclosure
from sitefold.data.names import column_key
from sitefold.data.splits import Indices
from sitefold.protocol.summaries import DataSummary, Feature, Features, Shares

if TYPE_CHECKING:  # the server has no need of polars
    from sitefold.data.tables.columns import Column

_MOST_COUNTED = 10_000  # rows, which come in random order
_MISSING, _ONE = "", "1"


def site_shares(columns: Sequence["Column"], told: Sequence[Feature], rows: Indices, rule: Disclosure) -> Shares:
    """In tenths, or in so few steps that each stands for enough patients. A share that rounds to 0 is left out."""
    rows, rule, shares = rows[:_MOST_COUNTED], rule.of_first(_MOST_COUNTED), {}
    steps = int(min(10, len(np.unique(rule.patients)) / rule.fewest))
    for column, feature in zip(columns, told, strict=True):
        values = column.values[rows]
        ones = {name: values == column.levels.index(name) for name in feature.categories}
        ones |= {_ONE: values == 1} if feature.kind == "flags" else {}
        ones |= {_MISSING: column.missing(rows)} if feature.gaps else {}
        if rounded := {name: parts / steps for name, one in ones.items() if (parts := round(one.mean() * steps))}:
            shares[column_key(feature.name)] = rounded
    return shares


def pooled_shares(summaries: Sequence[DataSummary]) -> Shares:
    told = [
        (summary.samples, summary.features.shares)
        for summary in summaries
        if summary.features and summary.features.shares
    ]
    total, pooled = sum(samples for samples, _ in told), defaultdict[str, Counter](Counter)
    for samples, shares in told:
        for column, own in shares.items():
            pooled[column].update({name: share * samples / total for name, share in own.items()})
    return {column: dict(own) for column, own in pooled.items()}


def centre_of(agreed: Features, feature: Feature) -> list[float]:
    """What to subtract from each of this feature's inputs."""
    shares = agreed.shares.get(column_key(feature.name), {})
    values = [shares.get(name, 0.0) for name in feature.categories or [_ONE]] if feature.kind != "numbers" else [0.0]
    return values + [shares.get(_MISSING, 0.0)] * feature.gaps
