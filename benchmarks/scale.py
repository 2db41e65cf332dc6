"""How the cost of a nearly empty round grows with the sites, and whether memory grows with the rounds."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sitefold.runs.folder import read_lines

PARTS = (0.1, 0.25, 0.5, 0.75, 1)  # of the run, where memory is shown


def measure(sites: int, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        settings = ["train.ranks=1", "train.steps=1", "train.device=cpu", f"federation.rounds={rounds}"]
        command = [sys.executable, "-m", "sitefold", "run", "digits_ddp", f"--sites={sites}", f"--out={out}"]
        started = time.monotonic()
        run = psutil.Popen([*command, *(f"--set={setting}" for setting in settings)], stdout=subprocess.DEVNULL)
        memory: dict[int, int] = {}
        while run.poll() is None:
            done = len(read_lines(out / "metrics.jsonl")[0])
            with suppress(psutil.Error):
                if 0 < done < rounds - 1:
                    memory[done] = sum(child.memory_full_info().pss for child in run.children(recursive=True))
            time.sleep(1)
        if run.returncode:
            raise SystemExit("The run failed.")
        whole = time.monotonic() - started
        seconds = statistics.median(record["seconds"] for record in read_lines(out / "metrics.jsonl")[0])
    marks = [min(memory, key=lambda done: abs(done - part * rounds)) for part in PARTS] if memory else []
    return (
        f"{sites} sites, {rounds} rounds: {whole:.0f} s; median round {seconds:.3f} s, {seconds / sites:.3f} s a site; "
        f"summed PSS {', '.join(f'{memory[done] / 1e6:,.0f} MB at round {done}' for done in marks)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs="+", default=[2, 4, 16])
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    for sites in arguments.sites:
        print(measure(sites, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
