"""What secure aggregation adds to a round, in time and in bytes, in a real POC with the kits' keys."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from memory import MODEL, SETTINGS, WIDTH

import sitefold
from sitefold.config.job import open_job
from sitefold.runs.folder import read_lines
from sitefold.runs.job_copy import copy_job


def measure(megabytes: int, sites: int, rounds: int, secure: bool) -> tuple[float, float]:
    """The medians over the rounds after the first: seconds outside training and scoring, and bytes both ways."""
    with tempfile.TemporaryDirectory() as scratch:
        job, settings = Path(scratch, "job"), {"federation.rounds": rounds, "federation.secure_aggregation": secure}
        copy_job(open_job("digits_ddp", SETTINGS | settings), job)
        (job / "app/custom/wide.py").write_text(
            MODEL.format(width=WIDTH, layers=round(megabytes * 1e6 / (4 * WIDTH**2)))
        )
        folder = sitefold.run(job, sites=sites, on="poc", out=Path(scratch, "run"), quiet=True).folder
        lines = read_lines(folder / "metrics.jsonl")[0][1:]
    overheads, sizes = [], []
    for line in lines:
        rows = line["sites"].values()
        overheads.append(line["seconds"] - max(row["seconds"]["train"] + row["seconds"]["evaluate"] for row in rows))
        sizes.append(sum(row["bytes_sent"] + row["bytes_received"] for row in rows))
    print(
        f"secure={secure}: {', '.join(f'{one:.2f}' for one in overheads)} s; {median(sizes) / 1e6:.2f} MB", flush=True
    )
    return median(overheads), median(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    plain, secure = (measure(arguments.megabytes, arguments.sites, arguments.rounds, on) for on in (False, True))
    print(f"overhead: {secure[0] / plain[0]:.2f} times; bytes: {secure[1] / plain[1]:.4f} times")


if __name__ == "__main__":
    main()
