"""Another commit's code, to measure beside today's."""

import hashlib
import os
import subprocess
from pathlib import Path

from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[1]


def check_out(commit: str, folder: Path) -> Path:
    if not (checkout := folder / commit).exists():
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
        checkout.mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=checkout, check=True)
    return checkout


def environment_of(checkout: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(checkout / "custom")}


def weights_digest(run: Path) -> str:
    weights = load_file(run / "model.safetensors")
    return hashlib.sha256(b"".join(weights[key].tobytes() for key in sorted(weights))).hexdigest()[:16]
