"""The `sitefold` command line: `arguments` lists the commands, and the other modules carry them out."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from sitefold.terminal import printable


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> None:
    """Print a table, never wrapped or cut, with its first `labels` columns set to the left."""
    header, *rows = ([printable(cell).replace("\n", " ").replace("\t", " ") for cell in row] for row in (header, *rows))
    figures = (Column(name, justify="right") for name in header[labels:])
    table = Table(*header[:labels], *figures, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=10**6, height=1, color_system=None, markup=False, emoji=False).print(table)
