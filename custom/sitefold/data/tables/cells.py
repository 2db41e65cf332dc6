"""What a column's cells say: missing values, numbers in either convention, and dates."""

import re
from collections.abc import Iterable

import numpy as np
import polars as pl

from sitefold.data.names import column_key, folded
from sitefold.settings.schema import Data

MISSING = [
    *("", "?", "??", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "<NA>", "NaN", "nan", "NAN", "-nan", "NaT"),
    *("NULL", "null", "Null", "(null)", "\\N", "#N/A", "#NA", "#NV", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"),
    "#NULL!",
]
MISSING_AMONG_NUMBERS = ["None", "none", ".", "-", "--", "–", "—"]  # among words, these may be categories
EITHER_MARK = r"^[+\-−]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234
_SURE_MARK = re.compile(rf"(?!{EITHER_MARK})[+-]?\d*([.,])\d+([eE][+-]?\d+)?")  # 1,5
_SPACES = r"[ '’\u{a0}\u{202f}\u{2009}]"
_CODE = r"[+-]?\d+([.,]\d+)?(e[+-]?\d+)?"
_TRUTH = {"true": 1.0, "false": 0.0}
_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-zé]{0,6}\.?"
_DAY = r"([0-2]?\d|3[01])"
_DATE = "|".join(
    [
        rf"\d{{4}}[-/.]\d\d?[-/.]{_DAY}",
        rf"{_DAY}([-/]|\. ?){_DAY}([-/]|\. ?)(\d\d|\d{{4}})",
        rf"{_DAY}(st|nd|rd|th|\.)?[-/ ]?{_MONTH}[-/ ,]*\d{{2,4}}",
        rf"{_MONTH}[- ]({_DAY}(st|nd|rd|th)?,?[- ])?\d{{2,4}}",
        r"(19|20)\d\d-(0[1-9]|1[0-2])|(0[1-9]|1[0-2])/(19|20)\d\d",
        r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    ]
)
_DATE_AND_TIME = rf"(?i)^([a-z]{{3,9}},? )?({_DATE})([T ,:]+\d\d?:\d\d.*)?$"


def written(column: pl.Series) -> pl.Series:
    """A typed column as a CSV file would have it."""
    if column.dtype == pl.Duration:
        return column.dt.to_string("iso")
    if column.dtype.is_float():
        return column.cast(pl.String).str.strip_suffix(".0")
    if column.dtype == pl.Datetime:
        return column.cast(pl.String).str.replace(r" 00:00:00(\.0+)?$", "")
    return column.cast(pl.String)


def missing_in(data: Data, column: str) -> tuple[list[str], list[float]]:
    """The words and the numbers that `data.missing` has for this column."""
    if isinstance(data.missing, dict):
        given = [cell for name, own in data.missing.items() if column_key(name) == column_key(column) for cell in own]
    else:  # a patient's number may be 999
        given = [] if column_key(column) == column_key(data.group or "") else data.missing
    numbers = [float(str(cell).replace(",", ".")) for cell in given if re.fullmatch(_CODE, str(cell).strip())]
    # Parquet may have them in single precision.
    return [folded(cell) for cell in given if isinstance(cell, str)], numbers + np.float32(numbers).tolist()


def without_words(text: pl.Series, words: list[str]) -> pl.Series:
    """In any letter case."""
    return without(text, [cell for cell in text.drop_nulls().unique() if folded(cell) in words]) if words else text


def present(cells: pl.Series) -> pl.Series:
    """Stripped, and null where a cell says that there is no value."""
    return without(cells.str.strip_chars(), MISSING)


def without(cells: pl.Series, marks: list[str]) -> pl.Series:
    return cells.set(is_mark, None) if (is_mark := cells.is_in(marks)).any() else cells


def is_dates(text: pl.Series) -> bool:
    sample = text.drop_nulls().head(1000)
    return len(sample) > 0 and sample.str.contains(_DATE_AND_TIME).sum() >= 0.9 * len(sample)


def sure_mark(cells: Iterable[str | None]) -> str | None:
    """The decimal mark of the first plain number that leaves no doubt of it."""
    return next((sure[1] for cell in cells if cell and (sure := _SURE_MARK.fullmatch(cell))), None)


def decimal_marks(text: pl.Series) -> set[str]:
    """Those that some cell can only have meant as its decimal mark."""
    plain = text.filter(~text.str.contains(EITHER_MARK))
    return {
        mark
        for mark in ".,"
        if plain.str.contains(rf"^[+\-−]?\d*\{mark}\d+([eE][+-]?\d+)?$").any()
        or (plain.str.contains(_grouped(mark)) & plain.str.contains("[.,]")).any()
    }


def with_points(text: pl.Series, mark: str) -> pl.Series:
    """Numbers as a program writes them. `mark` is the decimal mark, which matters only where a cell leaves a doubt."""
    for decimal in (mark, _other(mark)):
        if (is_grouped := text.str.contains(_grouped(decimal)).fill_null(False)).any():
            if decimal != mark:
                is_grouped &= ~text.str.contains(EITHER_MARK).fill_null(False)
            text = text.str.replace_all(rf"\{_other(decimal)}|{_SPACES}", "").zip_with(is_grouped, text)
    return text.str.replace_all(",", ".", literal=True).str.replace("−", "-", literal=True)


def numbers_of(text: pl.Series) -> pl.Series:
    """From what `with_points` gives. True is 1."""
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count() and text.str.contains("^(?i:true|false)$").any():
        numbers = numbers.fill_null(text.str.to_lowercase().replace_strict(_TRUTH, default=None))
    return finite(numbers)


def finite(numbers: pl.Series) -> pl.Series:
    return numbers if (is_finite := numbers.is_finite()).all() else numbers.set(~is_finite, None)


def _other(mark: str) -> str:
    return "." if mark == "," else ","


def _grouped(decimal: str) -> str:
    return rf"^[+\-−]?[1-9]\d{{0,2}}((\{_other(decimal)}|{_SPACES})\d{{3}})+(\{decimal}\d+)?$"
