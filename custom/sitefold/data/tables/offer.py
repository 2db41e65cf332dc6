"""A site's account of one column, within the rule of ten, and whether it is a feature unless the job says so."""

import re
from dataclasses import replace
from typing import Literal

import numpy as np

from sitefold.data.disclosure import Disclosure, Numbers
from sitefold.data.names import FEW_CATEGORIES
from sitefold.data.splits import Indices
from sitefold.data.tables.columns import Column
from sitefold.data.tables.missing_codes import codes_apart
from sitefold.data.tables.patients import is_named_as_identifier
from sitefold.errors import InputError
from sitefold.messages import LONGEST_NAME, MOST_CATEGORIES, Feature

LeftOut = Literal["identifier", "free text"]
_MOST_SUMMED = 100_000  # rows. More would not improve a scale.
_ENDS_IN_ID = re.compile(r"(?i:(.*[\W_])?(id|uid|uuid|guid|ssn|identifier))|.*[a-z](ID|Id)")


def describe(column: Column, rows: Indices, rule: Disclosure) -> Feature:
    if column.fault:
        raise InputError(column.fault)
    missing = column.missing()
    missing = missing[rows] if missing.any() else np.zeros(len(rows), np.bool_)
    gaps = rule.allows(missing)
    if missing.all():
        return Feature(column.name, "empty", gaps)
    if column.kind == "dates":
        return Feature(column.name, "dates")
    if column.kind == "text":
        return Feature(column.name, "text", gaps, categories=sorted(common_categories(column, rows, rule)))
    if np.count_nonzero(~missing[:_MOST_SUMMED]) > _MOST_SUMMED / 2:  # the rows are in random order
        rows, missing, rule = rows[:_MOST_SUMMED], missing[:_MOST_SUMMED], rule.of_first(_MOST_SUMMED)
    told = rule.summable(values := column.values[rows])
    if rule.allows(~missing) and _are_flags(values[~missing] if told is None else told):
        # They need no scale, and their sum is a count. A column of 1 and 2 with few 2 has no 0.
        return Feature(column.name, "flags", gaps, code=0.0 if rule.allows(values == 0) else None)
    if told is None:
        return Feature(column.name, "numbers", gaps)
    offsets = told - told[0]  # exact for a constant, and sound for a large mean
    code = next(iter(codes_apart(column)), None)
    feature = Feature(column.name, "numbers", gaps, len(told), float(told[0] + offsets.mean()), float(offsets.std()))
    return replace(feature, code=code) if code is not None and rule.allows(values == code) else feature


def common_categories(column: Column, rows: Indices, rule: Disclosure) -> list[str]:
    """Those that may be named, the most widespread first."""
    if is_named_as_identifier(column.name):
        return []
    names = (column.levels[code] for code in rule.common(column.values[rows]))
    return [name for name in names if len(name) <= LONGEST_NAME][:MOST_CATEGORIES]


def left_out_as(column: Column) -> LeftOut | None:
    """Why a column that the job does not list is no feature."""
    step = len(column.values) // 5000 + 1
    values = np.unique(present := column.values[::step][~column.missing(slice(None, None, step))])
    if column.kind != "dates" and len(values) > FEW_CATEGORIES:
        is_named = is_named_as_identifier(column.name)
        if is_named or (_ENDS_IN_ID.fullmatch(column.name) and 2 * len(values) > len(present)):
            return "identifier"
        # Whole numbers that never repeat, though chance alone would make over 7 pairs equal. Ages may be so listed.
        is_serial = len(values) == len(present) and not (values % 1).any() and len(values) ** 2 / 2 > 7 * np.ptp(values)
        if column.kind == "numbers" and is_serial and not 1 < values[0] < values[-1] <= 120:
            return "identifier"
    return "free text" if column.kind == "text" and len(column.levels) > FEW_CATEGORIES else None


def _are_flags(values: Numbers) -> bool:
    return bool(np.all((values == 0) | (values == 1)))
