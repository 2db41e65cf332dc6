"""The sites' statistics as a table in the terminal."""

import math

from sitefold.cli.tables import print_table
from sitefold.data.statistics.figures import Statistics
from sitefold.report.statistics_rows import Cell, blocks, notes
from sitefold.runs.folder import RunFolder
from sitefold.terminal import short_path

_MOST_BLOCKS = 60
_LONGEST = 40
_BARS = "·▁▂▃▄▅▆▇█"


def print_statistics(folder: RunFolder) -> None:
    whole = Statistics.read(folder.statistics)
    found, rows = blocks(whole), []
    for block in found[:_MOST_BLOCKS]:
        title = _short(block.title) + " (target)" * (block.role == "target")
        for number, row in enumerate(block.rows):
            names = ("" if number else title, _short(row.label)) if title else (row.label, "")
            rows.append([*names, *map(_shown, row.cells)])
    print()
    print_table(["", "", *map(_short, whole.sites), "all sites"], rows, labels=2)
    print()
    if more := len(found[_MOST_BLOCKS:]):
        print(f"{more:,} more columns are on the page.")
    for note in notes(whole):
        print(note)
    print(f"Page: {short_path(folder.statistics_page)}")


def _shown(cell: Cell) -> str:
    if not cell.bins:
        return cell.text
    top = max(share for _, share in cell.bins)
    return "".join(_BARS[math.ceil(share / top * (len(_BARS) - 1))] for _, share in cell.bins)


def _short(text: str) -> str:
    """A long name loses its middle: its end often tells it from the next."""
    return f"{text[: _LONGEST // 2 - 1]}…{text[-_LONGEST // 2 :]}" if len(text) > _LONGEST else text
