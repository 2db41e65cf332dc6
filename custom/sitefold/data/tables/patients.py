"""Finds the column that names patients with several rows: to ask about it, and for a real site to count by."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.disclosure import Mask, Numbers
from sitefold.data.names import FEW_CATEGORIES, name_key, quoted, some_of
from sitefold.data.splits import Identities, Indices, hash_names
from sitefold.data.tables.columns import Column, cell_identities, read_shared_columns
from sitefold.data.tables.table import Rows
from sitefold.errors import InputError

_NUMBER = r"(u?id|no|nr|nbr|num|number|code|key|name|barcode)"
_NAMES_A_PATIENT = re.compile(
    rf"(patient|subject|participant|person|donor|pat|pt|subj|medicalrecord|chart|socialsecurity|nhs){_NUMBER}"
    r"|mrn|ssn|usubjid"
)
_MAY_NAME_ONE = re.compile(
    r"(case|lesion|study|exam|encounter|admission|hadm)(instance)?u?id|patient|participant|subject|p?id"
)
_NAMES_A_PERSON = re.compile(
    r"donor|uid|uuid|guid|identifier|(full|first|given|fore|middle|last|family|sur)?name"
    r"|(email|home|street)?address|email|(tele)?phone(number)?"
)
_MAY_NAME_A_FEW = re.compile(r"patient|participant|subject|p?id|(full|last|family|sur)?name")
_MOST_VISITS = 25  # a value with more rows could as well be a hospital
_ALIKE, _FIXED = 0.25, 0.6  # strengths of a tie: the share of the distance between strangers that it takes away
_SAMPLE, _PAIRS = 10_000, 300
_DAY_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%Y")


def check_patients(rows: Rows, names: Sequence[str], labels: NDArray, data: Data) -> None:
    """Ask for `data.group` if a column beside images or texts could name patients. `names` have no other role."""
    if asks_about_patients(data):
        check_columns(rows, read_shared_columns(rows, names), labels, has_inputs=False)


def asks_about_patients(data: Data) -> bool:
    """Whether the run examines its data, and its job has not set `data.group`."""
    return data.group is None and rules_of(data).examines_data


def check_columns(rows: Rows, columns: Sequence[Column], labels: NDArray, has_inputs: bool = True) -> None:
    """Ask for `data.group` if a column could name patients. `has_inputs`: the model's inputs are among them."""
    columns = [_with_all_digits(rows, column) for column in columns]
    if names := _by_heading(rows, columns) or _TiedRows(columns, labels, has_inputs).tying_columns():
        raise InputError(
            f"{rows.path}: the column {some_of(list(map(repr, names)), 4, ' or ')} could name patients who have "
            "several rows, and no patient may be both trained and scored on. If so, set data.group = "
            f"{quoted(names[0])}. If each row is another patient, set data.group = false."
        )


def find_patients(rows: Rows, names: Sequence[str], has_inputs: bool = False) -> Identities | None:
    """Each row's patient, by the likeliest of these columns and of those named as identifiers. No job has a say."""
    names = [name for name in rows.tables[0].columns if name in names or is_named_as_identifier(name)]
    columns = [_with_all_digits(rows, column) for column in read_shared_columns(rows, names)]
    found = (
        _by_heading(rows, columns)
        or [one.name for one in columns if _NAMES_A_PATIENT.fullmatch(_letters(one.name)) and not one.missing().all()]
        or _TiedRows(columns, np.zeros(sum(map(len, rows.tables))), has_inputs).tying_columns()
        or [one.name for one in columns if _MAY_NAME_A_FEW.fullmatch(_letters(one.name)) and _has_repeats(one)]
    )
    return hash_names(map(name_key, rows.as_written(found[0]))) if found else None


def _by_heading(rows: Rows, columns: Sequence[Column]) -> list[str]:
    """The columns with repeats under a patient's heading, the surest headings first."""
    sure, likely = [], []
    for column in columns:
        if _NAMES_A_PATIENT.fullmatch(_letters(column.name)):
            if (_counts(column) > 1).any():
                sure.append(column.name)
        elif _MAY_NAME_ONE.fullmatch(_letters(column.name)):
            counts = _counts(column, slice(len(rows.tables[0])))  # two files may each number their rows from 1
            if (counts > 1).any() and (len(counts) > 10 or counts.max() <= len(counts)):
                likely.append(column.name)
    return sure + likely


def _counts(column: Column, rows: slice = slice(None)) -> Indices:
    return np.unique(column.values[rows][~column.missing(rows)], return_counts=True)[1]


def _has_repeats(column: Column) -> bool:
    """Whether a value repeats. Two values alone may say who is a patient and who a control, so they do not count."""
    counts = _counts(column)
    return len(counts) != 2 and bool((counts > 1).any())


def _with_all_digits(rows: Rows, column: Column) -> Column:
    """A column of very long numbers as text, since as floats neighbouring numbers of 17 digits are one."""
    if column.kind != "numbers" or not column.ends[1] >= 2**53:
        return column
    levels, values = np.unique(rows.text(column.name).fill_null("").to_numpy().astype(str), return_inverse=True)
    return Column(column.name, "text", np.where(column.missing(), -1, values), levels.tolist())


def with_copies_together(rows: Rows, columns: Sequence[Column], is_test: Mask, identities: Identities) -> Identities:
    """Give equal rows one identity, unless so many could be equal by chance. The last column is a target."""
    count, columns = len(is_test), [column for column in columns if column.kind != "dates"]
    one, other = np.random.default_rng(0).integers(count, size=(2, 2000))
    agreement = [np.mean(np.isclose(c.values[one], c.values[other], 0, 0, equal_nan=True)) + 1e-4 for c in columns]
    finest = [columns[place] for place in np.argsort(agreement)[:8]]  # which spares most tables a pass over all
    if _repeats(cell_identities(finest, count)) <= 2 + 10 * np.prod(agreement) * count**2:
        return identities
    cells = cell_identities(columns, count)
    if _repeats(cells) <= 0.9 * _repeats(cell_identities(columns[:-1], count)):
        return identities  # two patients often differ in the target
    if (copies := np.isin(cells[is_test], cells[~is_test])).sum() > 2 + len(copies) / 100:
        raise InputError(
            f"{copies.sum():,} test rows are copies of training rows (the first: "
            f"{rows.where(int(np.flatnonzero(is_test)[copies][0]))}), which would flatter the score. Delete them. If "
            "each row is another patient, set data.group = false."
        )
    return pl.DataFrame({"own": identities, "cells": cells}).select(pl.col("own").min().over("cells"))["own"].to_numpy()


def _repeats(cells: Identities) -> int:
    return len(cells) - pl.Series(cells).n_unique()


def is_named_as_identifier(name: str) -> bool:
    """Whether a column's name says that it identifies a person, a case or a row."""
    return any(pattern.fullmatch(_letters(name)) for pattern in (_NAMES_A_PATIENT, _MAY_NAME_ONE, _NAMES_A_PERSON))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


class _TiedRows:
    """Finds columns whose repeated values tie rows together, as a patient's number does.

    Two rows of one patient are alike in the witnesses: some other columns, and last the target. So are two rows with
    one weight, but no more than rows with neighbouring weights. A hospital has many rows, and fixes little about them.
    """

    def __init__(self, columns: Sequence[Column], labels: NDArray, has_inputs: bool) -> None:
        self._columns = [_in_order_of_time(column) if column.kind == "dates" else column for column in columns]
        self._has_inputs, self._rng = has_inputs, np.random.default_rng(0)
        labels = labels.reshape(len(labels), -1)
        self._sample = self._rng.choice(len(labels), min(len(labels), _SAMPLE), replace=False)
        most = np.clip(10_000 // (len(columns) + 1), 8, 64)  # so that time is linear in the columns
        target = labels @ np.linspace(1, 2, labels.shape[1])
        self._witnesses = [
            *sorted(self._columns, key=lambda column: column.name)[:: len(columns) // most + 1],
            Column("", "numbers" if labels.dtype.kind == "f" else "text", target),
        ]
        self._is_ordered = np.array([one.kind != "text" for one in self._witnesses])
        self._code_counts = np.array([0 if one.kind == "dates" else len(self._codes(one)) for one in self._witnesses])
        gaps = self._gaps(self._rng.integers(len(labels), size=(2, 4 * _PAIRS)))
        typical = np.array([np.median(apart) if len(apart := own[own > 0]) else 1 for own in gaps.T])
        self._scales = np.where(self._is_ordered, 2 * typical, 1e-9)
        self._usual = np.nansum(self._distances(gaps, np.nan), 0) / np.maximum((gaps >= 0).sum(0), 1)
        self._strangers = self._distances(gaps, self._usual)

    def tying_columns(self) -> list[str]:
        """The names of such columns, those with the most values first: a patient's other traits tie rows too."""
        found = sorted(filter(self._ties_rows, self._columns), key=lambda column: -len(self._codes(column)))
        return [column.name for column in found]

    def _ties_rows(self, column: Column) -> bool:
        if len(codes := self._codes(column)) <= FEW_CATEGORIES:
            return False
        # A sample would part most of the repeats of a column with very many values.
        rows = self._rng.permutation(len(column.values)) if len(codes) > _SAMPLE / 5 else self._sample
        share, rows = len(rows) / len(column.values), rows[~column.missing(rows)]
        rows = rows[np.argsort(column.values[rows])]
        starts = np.flatnonzero(np.diff(column.values[rows], prepend=np.nan))
        sizes = np.diff(starts, append=len(rows))
        if np.count_nonzero(sizes > 1) < 5:
            return False
        same, neighbours = (self._distances(self._gaps(rows[at]), self._usual) for at in self._pairs(starts, sizes))
        is_synonym = ~same.any(0) & (self._code_counts == len(codes))  # as a code and its description are
        visits = np.median(np.repeat(sizes, sizes)) / share
        is_headed_so = not self._has_inputs and re.search(r"(?i)([\W_](id|no|nr)|number|num)\W*$", column.name)
        if (is_headed_so or _is_written_as_an_id(column, codes)) and not is_synonym[-1]:
            is_in_blocks = np.count_nonzero(np.diff(column.values)) < 2 * len(codes)
            if column.kind == "text" or codes[-1] > 120 or is_in_blocks:  # else a score, which may decide the target
                neighbours[:, -1] = self._strangers[: len(neighbours), -1]  # patients may be numbered by their outcome
            is_even = visits <= 6 or (visits <= _MOST_VISITS and sizes.var() < sizes.mean() / 3)
            is_even = is_even or bool(column.levels and not self._usual[-1])  # beside masks, no target can clear a code
            if not self._has_inputs and is_even and (column.levels or visits > 1):  # their images may tie them
                return True
        is_used = (self._usual > 0) & ~is_synonym & [one is not column for one in self._witnesses]
        could_be_ages = column.kind == "numbers" and codes[0] > 1 and codes[-1] <= 120
        if column.kind == "numbers" and 1 < codes[0] < codes[-1] < 1000 and _cycles(column):
            if all(_cycles(one) for one in self._witnesses[:-1]):
                return False  # columns that all run in cycles, as in a factorial design, tie each other
            could_be_ages = True
        return self._are_tied(same, neighbours, is_used, bool(visits <= _MOST_VISITS), needs_several=could_be_ages)

    def _are_tied(self, same: Numbers, neighbours: Numbers, is_used: NDArray, few: bool, needs_several: bool) -> bool:
        """By the target; by most of the row; or, with `few` rows a value, by one measurement or two separate traits."""
        weights = is_used / np.where(is_used, self._usual, 1)
        strength = (np.minimum(neighbours.mean(0), self._usual) - same.mean(0)) * weights
        is_tied = strength >= _ALIKE
        if is_tied.sum() > max(2 - few, is_used.sum() / 2) and _is_no_chance(same @ weights, neighbours @ weights):
            return True
        is_tied[is_tied] = [_is_no_chance(same[:, one], neighbours[:, one]) for one in np.flatnonzero(is_tied)]
        equal, is_fixed = self._strangers == 0, is_tied & (strength >= _FIXED) & (not needs_several)
        fixes_a_measure = (is_fixed & self._is_ordered & (equal.mean(0) < 0.05)).any()
        ties_two = is_tied.sum() > 1 and equal[:, is_tied].all(1).mean() <= 0.75 * equal[:, is_tied].mean(0).min()
        return bool(is_fixed[-1] or (few and (fixes_a_measure or ties_two)))

    def _codes(self, column: Column) -> NDArray:
        """The sample's different values; with fractions, such as a centre's 1.01, only if nearly all repeat."""
        values = column.values[self._sample[~column.missing(self._sample)]]
        codes, counts = np.unique(values, return_counts=True)
        return codes if (codes == codes.round()).all() or np.mean(counts > 2) > 0.9 else codes[:0]

    def _pairs(self, starts: Indices, sizes: Indices) -> tuple[Indices, Indices]:
        """Places among sorted rows: pairs with one value, and their first rows with rows of neighbouring values."""
        turns = min(5, int(np.median(sizes[sizes > 1])) // 2)  # few, so that a common value such as 0 decides nothing
        value, turn = self._rng.permutation(np.argwhere(sizes[:, None] > 2 * np.arange(turns) + 1))[:_PAIRS].T
        first, before, after = starts[value] + 2 * turn, starts[value] - 2 * turn, (starts + sizes)[value] + 2 * turn
        others = np.stack([np.tile(first, 4), np.concatenate([before - 2, before - 1, after, after + 1])])
        return np.stack([first, first + 1]), others[:, (others[1] >= 0) & (others[1] < sizes.sum())]

    def _gaps(self, pairs: Indices) -> Numbers:
        values = np.stack([np.where(one.missing(pairs), np.nan, one.values[pairs]) for one in self._witnesses], -1)
        return np.abs(values[0] - values[1])

    def _distances(self, gaps: Numbers, if_missing: Numbers | float) -> Numbers:
        """Gaps between two rows, scaled to lie from 0 to 1."""
        return np.where(np.isnan(gaps), if_missing, 1 - np.hypot(1, gaps / self._scales) ** -2)


def _cycles(column: Column) -> bool:
    """Whether its values come round in one order, as those of 30 + i % 50 do."""
    values = column.values[:_SAMPLE]
    period = len(np.unique(values))
    return period < len(values) and np.array_equal(values[period:], values[:-period])


def _is_no_chance(same: Numbers, others: Numbers) -> bool:
    """By Chernoff's bound on the chance that so small a sum of distances is drawn from `others`."""
    rates = np.array([[0.5], [1], [2], [5], [20], [100]]) / others.mean()
    moments = (np.exp(-rates * others).sum(1) + 1) / (len(others) + 1)
    return bool(np.min(rates[:, 0] * same.sum() + len(same) * np.log(moments)) < np.log(1e-5))


def _is_written_as_an_id(column: Column, codes: NDArray) -> bool:
    """Such as P017, 704211, or all the numbers from 1 on."""
    if column.kind == "numbers":
        return bool(codes[0] >= 10_000 or (codes[0] in (0, 1) and codes[-1] - codes[0] == len(codes) - 1))
    return column.kind == "text" and bool(pl.Series(column.levels[:1000]).str.contains(r"^\S*\d\S*$").all())


def _in_order_of_time(dates: Column) -> Column:
    text = pl.Series(dates.levels, dtype=pl.String).str.replace_all(r"[./]", "-").str.replace(r"[ t]\d\d?:.*", "")
    days = min((text.str.to_date(form, strict=False) for form in _DAY_FORMATS), key=pl.Series.null_count)
    return replace(dates, values=np.append(days.arg_sort().arg_sort().to_numpy(), -1)[dates.values])
