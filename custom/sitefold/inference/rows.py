"""A file's rows, each with its results beside it, as CSV."""

import json
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import polars as pl

from sitefold.config.resuming import data_paths
from sitefold.data.names import counted, folded
from sitefold.data.tables import table_files
from sitefold.data.tables.table import Table, written
from sitefold.errors import InputError
from sitefold.files import replacing
from sitefold.inference.saved_model import TrainedModel
from sitefold.plugins import Target

_STARTS_A_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_IS_A_NUMBER = r"^ *[+-]?[\d., ]*(\d[eE][+-]?\d+)?$"


def the_one_file(model: TrainedModel, arguments: Namespace, kind: str) -> Path:
    file = arguments.files[0]
    if len(arguments.files) > 1 or not file.is_file():
        raise InputError(f"This run takes one {kind}, and {' '.join(map(str, arguments.files))} is not one file.")
    if arguments.out:
        _check_out(arguments.out, file, model)
    return file


def write_rows(table: Table, results: dict[str, pl.Series], notes: list[str], out: Path | None) -> None:
    """With no `out`, the CSV is printed."""
    header, frame = _beside(table, results)
    text = header.write_csv(include_header=False) + frame.write_csv(include_header=False)
    for note in table.notes + notes:
        print(f"Note: {note}", file=sys.stderr)
    if not out:
        sys.stdout.write(text)
        return
    with replacing(out) as scratch:
        scratch.write_text(text, "utf-8", newline="")
    print(f"Wrote {counted(len(frame), 'row')} to {out}")


def _check_out(out: Path, file: Path, model: TrainedModel) -> None:
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"--out {out}: give the name of a file that ends in .csv.")
    if not out.exists():
        return
    trained_on = data_paths(model.fingerprint).values()
    data = [file, *(table for path in trained_on if path.exists() for table in table_files(path))]
    if any(map(out.samefile, data)):
        raise InputError(f"--out {out} would overwrite the data itself. Give another name.")


def named_outputs(model: TrainedModel, outputs: np.ndarray) -> dict[str, pl.Series]:
    form, names = model.task.target, model.schema.classes or [str(number) for number in range(model.schema.outputs)]
    if form in (Target.VALUES, Target.EVENT):
        if model.schema.outputs == 1:
            return {"prediction": pl.Series(outputs[:, 0])}
        targets = model.settings.data.target or []
        return {f"prediction_{name}": pl.Series(column) for name, column in zip(targets, outputs.T, strict=False)}
    outputs = outputs[:, : len(names)]
    if form == Target.FLAGS:
        found = pl.Series(["|".join(names[label] for label in np.flatnonzero(row)) or None for row in outputs >= 0.5])
    else:
        found = pl.Series(names).gather(outputs.argmax(1))
    shares = {f"p_{name}": pl.Series(column) for name, column in zip(names, outputs.T, strict=True)}
    return {"prediction": as_text(found), **shares}


def _beside(table: Table, results: dict[str, pl.Series]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The header and the rows. The file's own columns come first, and one that has a result's name gives way."""
    columns, names, taken = list(table.original.values()), [], set(map(folded, results))
    for name in (column.name for column in columns):
        while name and folded(name) in taken:
            name = f"input_{name}"
        taken.add(folded(name))
        names.append(name)
    count, cells = len(columns[0]), as_text(pl.concat(map(_as_written, columns))).replace("", None)
    rows = pl.repeat(None, count, dtype=pl.Int64, eager=True).scatter(table.rows, np.arange(len(table)))
    parts = [cells.slice(place * count, count) for place in range(len(columns))]
    parts += [result.gather(rows) for result in results.values()]  # a remark has none
    header = as_text(pl.Series([*names, *results])).replace("", None).to_frame().transpose()
    return header, pl.DataFrame({str(place): part for place, part in enumerate(parts)})


def _as_written(column: pl.Series) -> pl.Series:
    if not column.dtype.is_nested() and column.dtype != pl.Binary:
        return written(column)
    cells = [None if cell is None else json.dumps(cell, ensure_ascii=False, default=str) for cell in column.to_list()]
    return pl.Series(cells, dtype=pl.String)


def as_text(cells: pl.Series) -> pl.Series:
    """A spreadsheet would run a cell that starts as a formula does."""
    cells = cells.cast(pl.String).str.replace_all("\0", "")
    is_formula = cells.str.contains(_STARTS_A_FORMULA) & ~cells.str.contains(_IS_A_NUMBER)
    return pl.select(pl.when(is_formula).then("'" + cells).otherwise(cells)).to_series()
