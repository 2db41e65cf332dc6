"""Whether seeded runs give the same bits as they did at another commit: a check for changes that only move code.

    python benchmarks/same_bits.py COMMIT FOLDER [RUN...]

The commit's runs are recorded in FOLDER, once. Bits depend on the processor, so both sides run on this machine.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from release import ROOT, check_out, environment_of, weights_digest

SHORT = "federation.rounds=3 train.steps=6 train.threads=1"
ZERO = "train.engine=deepspeed deepspeed.zero_stage="
RUNS = {
    "ddp": f"run digits_ddp {SHORT} train.accumulation=2 train.keep_optimizer=true data.augment=true",
    "threads": "run cifar10_ddp federation.rounds=2 train.steps=6 train.ranks=1 train.threads=4 model.name=resnet9"
    " data.limit=256",
    "zero1": f"train boolops_zero1 {SHORT} train.keep_optimizer=true",
    "zero3": f"run digits_ddp {SHORT} federation.sites=1 {ZERO}3 federation.strategy=fedprox",
    "scaffold": f"run digits_ddp {SHORT} train.ranks=1 federation.strategy=scaffold data.split=dirichlet",
    "topk": f"run digits_ddp {SHORT} train.ranks=1 federation.compression=topk federation.strategy=fedprox",
    "capped": f"run regression {SHORT} train.ranks=1 federation.compression=int8 federation.max_update_norm=0.1",
    "script": "run script_ddp federation.rounds=2 train.ranks=1 train.threads=1 federation.compression=topk",
}


def digest(checkout: Path, name: str, out: Path) -> str:
    verb, job, *settings = RUNS[name].split()
    if not (out / "model.safetensors").exists():
        command = [sys.executable, "-m", "sitefold", verb, str(checkout / "jobs" / job), "--out", str(out)]
        command += [word for setting in settings for word in ("--set", setting)]
        subprocess.run(command, env=environment_of(checkout), check=True, stdout=subprocess.DEVNULL)
    return weights_digest(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--record-only", action="store_true")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    checkout = check_out(arguments.commit, folder)
    shutil.rmtree(folder / "now", ignore_errors=True)
    differing = 0
    for name in arguments.runs:
        before = digest(checkout, name, checkout / "runs" / name)
        now = before if arguments.record_only else digest(ROOT, name, folder / "now" / name)
        differing += now != before
        print(name, before, "" if arguments.record_only else "same" if now == before else f"is now {now}", flush=True)
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
