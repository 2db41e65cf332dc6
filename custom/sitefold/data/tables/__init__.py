"""Patient tables: CSV, Excel and Parquet. The command line imports this file, so no torch or polars here."""

from pathlib import Path

from sitefold.data.names import some_of
from sitefold.errors import InputError

WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls")
PARQUET_ENDINGS = (".parquet", ".pq")
TEXT_ENDINGS = (".csv", ".tsv")
TABLE_ENDINGS = (*TEXT_ENDINGS, *WORKBOOK_ENDINGS, *PARQUET_ENDINGS)


def table_files(path: Path) -> list[Path]:
    """The files that `data.path` means: one table, or a folder's train.* and test.*."""
    if not path.is_dir():
        return [path]
    try:
        files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    train, test = ([file for file in files if file.name.lower().startswith(side)] for side in ("train.", "test."))
    if len(train) != 1 or len(test) > 1:
        raise InputError(
            f"data.path: the folder {path} should hold one table named train.* and one named test.*, and it holds "
            f"{some_of([file.name for file in train + test or files]) or 'no file'}. Or give the path of one table."
        )
    return train + test
