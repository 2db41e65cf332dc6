"""A site's account of one column, from its training rows and within the rule of ten."""

from dataclasses import replace

import numpy as np

from sitefold.data.disclosure import Disclosure, Numbers
from sitefold.data.splits import Indices
from sitefold.data.tables.columns import Column
from sitefold.data.tables.concerns import is_named_as_identifier
from sitefold.errors import InputError
from sitefold.messages import LONGEST_NAME, MOST_CATEGORIES, Feature


def describe(column: Column, rows: Indices, rule: Disclosure) -> Feature:
    if column.fault:
        raise InputError(column.fault)
    values = column.values[rows]
    missing = replace(column, values=values).missing()  # not a second gather: the rows are in no order
    gaps = rule.allows(missing)
    if missing.all():
        return Feature(column.name, "empty", gaps)
    if column.kind == "dates":
        return Feature(column.name, "dates")
    if column.kind == "text":
        return Feature(column.name, "text", gaps, categories=sorted(common_categories(column, rows, rule)))
    told = rule.summable(values)
    if rule.allows(~missing) and _are_flags(values[~missing] if told is None else told):
        return Feature(column.name, "flags", gaps)  # they need no scale, and their sum is a count
    if told is None:
        return Feature(column.name, "numbers", gaps)
    offsets = told - told[0]  # exact for a constant, and sound for a large mean
    return Feature(column.name, "numbers", gaps, len(told), float(told[0] + offsets.mean()), float(offsets.std()))


def common_categories(column: Column, rows: Indices, rule: Disclosure) -> list[str]:
    """Those that may be named, the most widespread first."""
    if is_named_as_identifier(column.name):  # without data.group, ten visits of one patient count as ten patients
        return []
    names = (column.levels[code] for code in rule.common(column.values[rows]))
    return [name for name in names if len(name) <= LONGEST_NAME][:MOST_CATEGORIES]


def _are_flags(values: Numbers) -> bool:
    return bool(np.all((values == 0) | (values == 1)))
