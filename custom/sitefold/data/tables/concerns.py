"""Features that would flatter a score: identifiers, and columns that give the target away."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sitefold.data.groups import likely_patient_columns
from sitefold.data.splits import Indices
from sitefold.data.tables.columns import Column
from sitefold.messages import Concern

_ENDS_IN_ID = re.compile(r"(?i:(.*[\W_])?(id|uid|uuid|guid|ssn|identifier))|.*[a-z](ID|Id)")
_NAMES_A_PERSON = re.compile(
    r"id|uid|uuid|guid|identifier|(full|first|given|fore|middle|last|family|sur)?name"
    r"|(email|home|street)?address|email|(tele)?phone(number)?"
)
_MOST_ROWS = 5000  # that are looked at
_FEWEST_ROWS = 10  # under which a pattern may be chance


def is_named_as_identifier(name: str) -> bool:
    return bool(likely_patient_columns([name]) or _NAMES_A_PERSON.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def concerns_of(features: Iterable[Column], rows: Indices, outcomes: NDArray) -> list[Concern]:
    """`rows` are in no telling order, with one for each patient. `outcomes` has a column for each target."""
    every_row, rows, concerns = rows, rows[:_MOST_ROWS], []
    targets = [_ranks(outcome) for outcome in outcomes[rows].T]
    for column in features:
        if column.missing(rows).all() and column.missing(every_row).all():
            concerns.append(Concern("empty", column.name))
        elif _identifies(column, rows):
            concerns.append(Concern("identifier", column.name))
        elif column.kind == "numbers" or (column.kind == "text" and 2 * len(column.levels) < len(column.values)):
            order = np.argsort(column.values[rows], kind="stable")
            if any(_is_foretold(target[order]) for target in targets):
                concerns.append(Concern("leak", column.name))
    return concerns


def _identifies(column: Column, rows: Indices) -> bool:
    """By its name, or as whole numbers that never repeat, though they lie so close that measurements would."""
    present = column.values[rows][~column.missing(rows)]
    values = np.unique(present)
    if column.kind == "dates" or len(values) < _FEWEST_ROWS:
        return False
    if is_named_as_identifier(column.name) or (_ENDS_IN_ID.fullmatch(column.name) and 2 * len(values) > len(present)):
        return True
    if column.kind != "numbers" or len(values) < len(present) or (values != values.round()).any():
        return False
    return bool(len(values) ** 2 / 2 / np.ptp(values) > 7)  # the pairs that chance alone would make equal


def _ranks(outcome: NDArray) -> NDArray:
    return np.unique(outcome, return_inverse=True)[1]


def _is_foretold(target: Indices) -> bool:
    """In the order of a feature that gives it away, missing values last, neighbours have all but the same target."""
    counts = np.bincount(target)
    if len(target) - counts.max() < _FEWEST_ROWS:
        return False
    if len(counts) * 5 > len(target) or len(counts) > 20:  # a measurement
        return bool(np.mean(np.diff(target) ** 2.0) < 0.03 * 2 * target.var())
    by_chance = len(target) * (1 - np.sum((counts / len(target)) ** 2))
    return bool(np.count_nonzero(np.diff(target)) - (len(counts) - 1) < 0.1 * by_chance)
