"""`stats`."""

import math
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from sitefold.cli.arguments import overrides
from sitefold.data.statistics.figures import Statistics
from sitefold.report.statistics_rows import Cell, blocks, notes
from sitefold.runs.folder import RunFolder

_MOST_BLOCKS = 60
_LONGEST = 40
_BARS = "·▁▂▃▄▅▆▇█"


def stats(arguments: Namespace) -> None:
    from sitefold.launch.federated import gather_statistics

    options = {name: getattr(arguments, name) for name in ("sites", "on", "out")}
    print_statistics(gather_statistics(arguments.job, overrides(arguments), **options))


def print_statistics(folder: RunFolder) -> None:
    whole = Statistics.read(folder.statistics)
    found = blocks(whole)
    sites = (Column(_plain(site, _LONGEST), justify="right") for site in (*whole.sites, "all sites"))
    table = Table("", "", *sites, box=None, pad_edge=False)
    for block in found[:_MOST_BLOCKS]:
        title = _plain(block.title, _LONGEST) + " (target)" * (block.role == "target")
        for number, row in enumerate(block.rows):
            names = ("" if number else title, _plain(row.label, _LONGEST)) if title else (row.label, "")
            table.add_row(*names, *map(_shown, row.cells))
    print()
    Console(width=10**6, height=1, color_system=None, markup=False, emoji=False).print(table)
    print()
    if more := len(found[_MOST_BLOCKS:]):
        print(f"{more:,} more columns are on the page.")
    for note in notes(whole):
        print(_plain(note))
    page = folder.statistics_page
    print(f"Page: {page.relative_to(Path.cwd()) if page.is_relative_to(Path.cwd()) else page}")


def _shown(cell: Cell) -> str:
    if not cell.bins:
        return cell.text
    top = max(share for _, share in cell.bins)
    return "".join(_BARS[math.ceil(share / top * (len(_BARS) - 1))] for _, share in cell.bins)


def _plain(text: str, longest: int | None = None) -> str:
    """A site's text must not steer the terminal. A long name loses its middle: its end often tells it from the next."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}" if longest and len(text) > longest else text
