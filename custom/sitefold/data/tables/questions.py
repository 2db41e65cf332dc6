"""Questions about a feature whose cells may not mean what they would be taken for. Stored runs are asked none."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from sitefold.data.disclosure import Disclosure
from sitefold.data.names import FEW_CATEGORIES, column_key, quoted
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.tables.columns import Column
from sitefold.data.tables.differences import as_missing, as_real, check_alike
from sitefold.data.tables.missing_codes import codes_apart
from sitefold.data.tables.offer import describe
from sitefold.errors import InputError
from sitefold.messages import Feature
from sitefold.settings.limits import shown
from sitefold.settings.schema import Data, Share

_MEASURED = re.compile(r"(?P<bound>[<>≤≥~]=?)? ?[$€£¥]? ?[+-]?[\d.,]*\d ?(?P<unit>[^\d\s.,:/+-].{0,20})?")


def check_cells(column: Column, data: Data) -> None:
    """Ask about numbers among words, and about a code for a missing value that can hardly be a value."""
    if column.kind == "text" and asks(column, data, [*data.categorical, *data.categories]):
        _check_words(column, data.path)
    if column.kind == "numbers" and asks(column, data, data.differs):
        for code in (code for code, is_far in codes_apart(column).items() if is_far):
            raise InputError(
                f"{data.path}: {code:.9g} in the column {column.name!r} lies far from its other values. "
                f"{as_missing(column.name, code)} {as_real(column.name)}"
            )


def fitting(column: Column, agreed: Feature, data: Data) -> Column:
    """The column, if it is written as the run's sites wrote it. A late site or a new file took no part in that."""
    if not column.fault and asks(column, data, data.differs):
        own = Feature(column.name, "text", categories=column.levels)
        if column.kind == "numbers":
            check_cells(column, data)
            rows = np.arange(0, len(column.values), len(column.values) // 5000 + 1)
            own = describe(column, rows, Disclosure.of(Share(), rows, None))
            if own.kind == "numbers":  # the run's sites may have had its code too
                own = replace(own, code=None)
            elif own.kind == "flags" and column.ends[0] == column.ends[1]:
                own = Feature(column.name, "numbers", rows=len(rows), mean=column.ends[0])  # such as the site's number
        if agreed.rows != 1:  # as public bounds have it, which are no figures of data
            check_alike({"this site": own, "the run's sites": agreed})
    return column


def asks(column: Column, data: Data, answered: list[str]) -> bool:
    """Whether the run is a new one, and the job has not answered for this column."""
    return preprocessing_of(data).version > 2 and column_key(column.name) not in map(column_key, answered)


def _check_words(column: Column, path: str | None) -> None:
    """Ask about text that is numbers but for limits such as <5, units or stray words."""
    levels = column.levels[:: len(column.levels) // 2000 + 1]
    measured = [match for level in levels if (match := _MEASURED.fullmatch(level))]
    plain = {match[0] for match in measured if not match["bound"] and not match["unit"]}
    in_few_units = sum(count for _, count in Counter(match["unit"] for match in measured).most_common(4))
    if (
        in_few_units > max(FEW_CATEGORIES, len(levels) / 2)
        or len(plain) > min(len(levels) / 2, max(FEW_CATEGORIES, len(levels) / 10))
        or (plain and any(match["bound"] for match in measured))
    ):
        raise InputError(
            column.fault
            or f"{path}: the column {column.name!r} holds numbers, and "
            f"{shown(next((level for level in levels if level not in plain), levels[0]))} is no plain number. Correct "
            "such cells, or list them in data.missing if they mean missing. If these are categories, set "
            f"data.categorical = [{quoted(column.name)}]; if they are no feature, list the column in data.ignore."
        )
