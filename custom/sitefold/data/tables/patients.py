"""The question about a column that could name patients with several rows, where `data.group` does not say."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sitefold.data.identities import Identities
from sitefold.data.names import quoted, some_of
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.tables.columns import Column, read_column
from sitefold.data.tables.row_identities import of_cells
from sitefold.data.tables.rows import Mask, Rows
from sitefold.data.tables.ties import Ties
from sitefold.errors import InputError
from sitefold.settings.schema import Data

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


def check_patients(rows: Rows, names: Sequence[str], labels: NDArray, data: Data) -> None:
    """For images and texts. `names` are the columns that have no role, and `labels` has an entry for each row."""
    if asks_about_patients(data):
        shared = [name for name in names if all(table.find(name) for table in rows.tables)]
        check_columns(rows, [read_column(rows.tables, name) for name in shared], labels, has_inputs=False)


def asks_about_patients(data: Data) -> bool:
    return data.group is None and preprocessing_of(data).version > 2


def check_columns(rows: Rows, columns: Sequence[Column], labels: NDArray, has_inputs: bool = True) -> None:
    """`has_inputs` says that the model's inputs are among the columns."""
    named = [column.name for column in columns if _is_named_so(column, len(rows.tables[0]))]
    named.sort(key=lambda name: not _NAMES_A_PATIENT.fullmatch(_letters(name)))
    if names := named or Ties(columns, labels, has_inputs).tying_columns():
        raise InputError(
            f"{rows.path}: the column {some_of(list(map(repr, names)), 4, ' or ')} could name patients who have "
            "several rows, and no patient may be both trained and scored on. If so, set data.group = "
            f"{quoted(names[0])}. If each row is another patient, set data.group = false."
        )


def with_copies_together(rows: Rows, columns: Sequence[Column], is_test: Mask, identities: Identities) -> Identities:
    """Gives equal rows one identity, unless so many could be equal by chance. The last column is a target."""
    count, columns = len(is_test), [column for column in columns if column.kind != "dates"]
    one, other = np.random.default_rng(0).integers(count, size=(2, 2000))
    agreement = [np.mean(np.isclose(c.values[one], c.values[other], 0, 0, equal_nan=True)) + 1e-4 for c in columns]
    finest = [columns[place] for place in np.argsort(agreement)[:8]]  # which spares most tables a pass over all
    if _repeats(of_cells(finest, count)) <= 2 + 10 * np.prod(agreement) * count**2:
        return identities
    cells = of_cells(columns, count)
    if _repeats(cells) <= 0.9 * _repeats(of_cells(columns[:-1], count)):  # two patients often differ in the target
        return identities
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
    return any(pattern.fullmatch(_letters(name)) for pattern in (_NAMES_A_PATIENT, _MAY_NAME_ONE, _NAMES_A_PERSON))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_named_so(column: Column, first_file: int) -> bool:
    is_plain = _NAMES_A_PATIENT.fullmatch(_letters(column.name))
    if not is_plain and not _MAY_NAME_ONE.fullmatch(_letters(column.name)):
        return False
    rows = slice(None if is_plain else first_file)  # two files may each number their rows from 1
    counts = np.unique(column.values[rows][~column.missing(rows)], return_counts=True)[1]
    return bool((counts > 1).any() and (is_plain or len(counts) > 10 or counts.max() <= len(counts)))
