"""Tables as plain aligned text, never wrapped or cut, the same on a terminal and in a pipe."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(header[0], *(Column(name, justify="right") for name in header[1:]), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=10**6, height=1, color_system=None, markup=False, emoji=False).print(table)
