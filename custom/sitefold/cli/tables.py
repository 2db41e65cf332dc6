"""Tables as plain aligned text, the same on a terminal and in a pipe."""

from collections.abc import Sequence

from rich.cells import cell_len


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned to the left, the others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        print("  ".join([row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))]))
