"""The rows of a CSV or TSV file that a user wrote, within limits that are checked first."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from sitefold.errors import InputError

MOST_BYTES = 256 * 2**20
MOST_LINES = 5_000_000
MOST_COLUMNS = 16_384  # a spreadsheet's own width
LONGEST_LINE = 131_072  # characters; also the csv module's limit for a cell

Row = tuple[int, list[str]]  # the line number and the cells


class NotText(InputError):
    pass


class PastLimit(InputError):
    def __init__(self, where: object, limit: str) -> None:
        super().__init__(f"{where} has more than {limit}, the limit for a table. Leave out what is not needed.")


@dataclass(frozen=True)
class DelimitedFile:
    path: Path
    lines: list[str]

    @classmethod
    def read(cls, path: Path) -> "DelimitedFile":
        # What spreadsheets write. Left free, the library takes a few Western accents for some other script.
        text = from_bytes(_content(path), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
        if text is None:
            raise NotText(f'{path} is not text that Sitefold can read. Save it as "CSV UTF-8".')
        lines = io.StringIO(str(text), newline=None).readlines()
        for number, line in enumerate(lines, 1):
            if len(line) > LONGEST_LINE:
                raise PastLimit(f"{path}, line {number}", f"{LONGEST_LINE:,} characters")
        return cls(path, lines)

    def rows(self, delimiter: str) -> Iterator[Row]:
        """Those that are not blank, each with the line that it starts on."""
        reader = csv.reader(self.lines, delimiter=delimiter, skipinitialspace=True)
        start = 1
        try:
            for raw in reader:
                if len(raw) > MOST_COLUMNS:
                    raise PastLimit(f"{self.path}, line {start}", f"{MOST_COLUMNS:,} columns")
                cells = [cell.strip() for cell in raw]
                if any(cells):
                    yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {start}: {error}. Look for a quote that is not closed.") from None


def _content(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise NotText(f"{path} is not a file. Put the table itself there.")
        if path.stat().st_size > MOST_BYTES:
            raise PastLimit(path, f"{MOST_BYTES // 2**20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if max(content.count(b"\n"), content.count(b"\r")) > MOST_LINES:
        raise PastLimit(path, f"{MOST_LINES:,} lines")
    return content


def cell_at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""
