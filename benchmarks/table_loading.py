"""Seconds and peak memory from a table's file to a site's first batch, beside a bare read by polars.

python benchmarks/table_loading.py [--rows N] [--columns N] [--format csv|parquet] [--decimals N] [--group]

A tenth of the columns are categories and a tenth are 0 or 1. A twentieth of each other column is missing.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def write_table(file: Path, rows: int, columns: int, decimals: int) -> None:
    import numpy as np
    import polars as pl

    rng = np.random.default_rng(0)
    cells = {"patient": pl.Series(np.arange(rows) // 4), "outcome": pl.Series(rng.integers(0, 2, rows))}
    for number in range(columns):
        if number % 10 == 0:
            column = pl.Series([f"ward {ward}" for ward in range(10)]).gather(rng.integers(0, 10, rows))
        elif number % 10 == 1:
            column = pl.Series(rng.integers(0, 2, rows))
        else:
            values = rng.normal(100, 15, rows).round(decimals)
            column = pl.Series(np.where(rng.random(rows) < 0.05, np.nan, values), nan_to_null=True)
        cells[f"x{number}"] = column
    getattr(pl.DataFrame(cells), f"write_{file.suffix[1:]}")(file)


def bare_read(file: Path, group: bool) -> None:
    import polars as pl

    getattr(pl, f"read_{file.suffix[1:]}")(file)


def read_as_numbers(file: Path, group: bool) -> None:
    from sitefold.data.tables.columns import side_by_side
    from sitefold.data.tables.reader import read_table

    table = read_table(file, ("outcome",), may_parse=lambda name: True)
    side_by_side(table.numbers, table.columns)


def load_site(file: Path, group: bool) -> None:
    """With the summary, the hold-out and the agreement."""
    import torch

    from sitefold.config.schema import Data, Model
    from sitefold.data.agreement import agree
    from sitefold.data.base import Request
    from sitefold.data.source import open_source

    patients = {"group": "patient"} if group else {"group": False, "ignore": ["patient"]}
    source = open_source(Data(name="table", path=str(file), target="outcome", **patients), 0, model=Model(name="mlp"))
    source.notes()
    train = source.site_data(agree([source.summary()]), 0, 1).train
    next(train.batches([Request(torch.arange(64))], torch.device("cpu")))


def measure(work, file: Path, group: bool) -> tuple[float, float, int]:
    """Seconds, seconds of CPU, and the peak in bytes, torch included. It needs a fresh process, on Linux."""
    import sitefold.data.source
    import sitefold.data.tables.loading  # noqa: F401  (imports are not timed)

    start, cpu_start = time.monotonic(), time.process_time()
    work(file, group)
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return time.monotonic() - start, time.process_time() - cpu_start, peak


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    parser.add_argument("--decimals", type=int, default=4)
    parser.add_argument("--group", action="store_true", help="four rows a patient, with data.group")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"table.{given.format}")
        in_a_fresh_process(write_table, file, given.rows, given.columns, given.decimals)
        print(f"{file.stat().st_size / 1e6:,.0f} MB of {given.format}")
        works = {"polars alone": bare_read, "read_table, as numbers": read_as_numbers, "a site's loading": load_site}
        figures = {name: in_a_fresh_process(measure, work, file, given.group) for name, work in works.items()}
    bare_seconds, bare_cpu, _ = figures["polars alone"]
    for name, (seconds, cpu, peak) in figures.items():
        print(
            f"{name}: {seconds:.2f} s ({seconds / bare_seconds:.1f} times), "
            f"{cpu:.2f} s of CPU ({cpu / bare_cpu:.1f} times), with a peak of {peak / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main()
