"""CPU time and peak memory of listing a folder of images and checking it for changes, by the number of files.

python benchmarks/listing.py

The files are empty, and none is decoded: this is the work that every start repeats.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CLASSES = 100


def make_files(root: Path, count: int) -> None:
    rows = ["file,label"]
    for number in range(count):
        label = f"class_{number % CLASSES}"
        file = root / label / f"image_{number // CLASSES:08}.jpg"
        if number < CLASSES:
            file.parent.mkdir()
        file.touch()
        rows.append(f"{label}/{file.name},{label}")
    (root / "labels.csv").write_text("\n".join(rows))


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(root: Path, labels: str) -> tuple[float, float]:
    """CPU seconds, and peak megabytes above the imports. It needs a fresh process, on Linux."""
    from sitefold.config.schema import Data
    from sitefold.data.images.cache import stamp_files
    from sitefold.data.images.folder import list_folder
    from sitefold.data.splits import choose, hash_names

    idle, start = megabytes("VmRSS"), time.process_time()
    listing = list_folder(root, Data(name="folder", labels=labels, group=False))
    choose(listing.labels, listing.is_test, Data(name="folder"), 0, lambda: hash_names(listing.files))
    stamp_files(root, listing.files)
    return time.process_time() - start, megabytes("VmHWM") - idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Medians of {arguments.runs} runs\n{'Files':>8}  {'Labels':8} {'CPU s':>8} {'Peak MB':>8}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for count in arguments.files:
            with tempfile.TemporaryDirectory() as folder:
                make_files(Path(folder), count)
                for title, labels in (("folders", ""), ("CSV", "labels.csv")):
                    runs = [pool.submit(measure, Path(folder), labels).result() for _ in range(arguments.runs)]
                    seconds, peak = map(statistics.median, zip(*runs, strict=True))
                    print(f"{count:8,}  {title:8} {seconds:8.2f} {peak:8.0f}", flush=True)


if __name__ == "__main__":
    main()
