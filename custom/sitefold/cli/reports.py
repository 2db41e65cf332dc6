"""`report`, and the summaries that end a run and `stats`."""

import math
from argparse import Namespace
from pathlib import Path

from sitefold.cli import print_table
from sitefold.data.names import counted
from sitefold.data.statistics.figures import Statistics
from sitefold.errors import InputError
from sitefold.report import format_duration, tables
from sitefold.report.statistics_rows import Cell, blocks, notes
from sitefold.report.tables import headline_names, read_run
from sitefold.runs.folder import RunFolder
from sitefold.runs.journal import describe_score
from sitefold.terminal import short_path

_MOST_BLOCKS = 60
_LONGEST = 40
_BARS = "·▁▂▃▄▅▆▇█"


def report(arguments: Namespace) -> None:
    from sitefold.report.page import name_runs, write_comparison, write_report, write_statistics_page

    if len(arguments.runs) == 1:
        if arguments.out:
            raise InputError("--out is for a comparison of several runs. One run's report is its own report.html.")
        folder = RunFolder(arguments.runs[0])
        write_statistics_page(folder) if folder.statistics.exists() else write_report(folder.path)
        print_summary(arguments.runs[0])
        return
    for path in arguments.runs:
        RunFolder(path).check_is_training()
    results = {name: RunFolder(folder).read_result() for name, folder in name_runs(arguments.runs).items()}
    page = write_comparison(arguments.runs, arguments.out or arguments.runs[-1] / "comparison.html")
    _print_tables(tables.runs_table(results), tables.differences_table(results))
    print(f"Comparison: {page}")


def print_summary(folder: Path) -> None:
    if RunFolder(folder).statistics.exists():
        print_statistics(RunFolder(folder))
        return
    run = read_run(folder)
    result = run.result
    print()
    _print_tables(tables.score_table(run), tables.sites_table(run), tables.comparison_table(result))
    for site, facts in result["sites"].items():
        if facts["engine"] == "deepspeed" and (ranks := facts["optimizer_elements"]):
            counts = "; ".join(", ".join(f"{count:,} {role}" for role, count in rank.items()) for rank in ranks)
            print(f"{site}, fp32 optimizer elements by rank: {counts}")
    rounds, time = counted(result["rounds_completed"], "round"), format_duration(result.get("seconds"))
    print(f"{result['status'].capitalize()}: {rounds} in {time}")
    if (best := result.get("best")) and (tables.best_note(result) or result["status"] != "completed"):
        print(f"Best model:  {describe_score(best, headline_names(result, best))}, after round {best['round']}")
    if result["status"] == "completed":
        print(f"Final model: {describe_score(result['final'], headline_names(result, result['final']))}")
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    print(f"Run folder:  {shown}\nReport:      {shown / 'report.html'}")


def _print_tables(*shown: tables.Table) -> None:
    for table in shown:
        if table.rows:
            print_table(table.header, table.rows)
            print(*table.notes, "", sep="\n")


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
