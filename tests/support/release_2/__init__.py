"""What release 626efdd left behind: runs whose jobs lean on the defaults and the guesses of that release.

`regenerate.py` writes `stored/`. Nothing in it may be edited to make a test pass.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

STORED = Path(__file__).parent / "stored"
_EVERY_JOB = '[train]\nranks = 1\nthreads = 1\ndevice = "cpu"\n[federation]\nrounds = 4\n'
_TABLE = '[data]\nname = "table"\npath = "visits.csv"\n'
_SMALL = "image_size = 8\n" + _EVERY_JOB
JOBS = {
    "classes": f'[model]\nname = "linear"\n{_TABLE}target = "outcome"\nignore = ["grams"]\n{_EVERY_JOB}patience = 9\n',
    "grams": f'[model]\nname = "linear"\ntask = "regress"\n{_TABLE}target = "grams"\n{_EVERY_JOB}',
    "images": f'[model]\nname = "linear"\n[data]\nname = "folder"\npath = "images"\n{_SMALL}',
    "masks": f'[model]\nname = "unet"\nwidths = [2]\n[data]\nname = "folder"\npath = "scans"\n{_SMALL}',
    "texts": f'[model]\nname = "hf:base"\n[data]\nname = "text"\npath = "pairs.jsonl"\n{_EVERY_JOB}',
}
AS_WRITTEN = {"train.steps": 4, "federation.rounds": 4}
PREDICTED = {"classes": "visits.csv", "grams": "visits.csv"}


def pattern(shape, number, modulus):
    """Arithmetic, since NumPy does not promise to keep its random streams."""
    return (np.arange(np.prod(shape)).reshape(shape) + 7 * number) ** 3 % modulus


def write_project(folder, app):
    for name, settings in JOBS.items():
        shutil.copytree(app, folder / name / "app")
        (folder / name / "app/config/job.toml").write_text(settings)
        (folder / name / "meta.json").write_text(json.dumps({"name": name, "deploy_map": {"app": ["@ALL"]}}))
    rows = ["patient_id,ward,smokes,age,grams,outcome"]
    for row in range(480):
        patient, age = row // 3, 30 + (row // 3) ** 2 % 53
        outcome = "died" if age + row**3 % 31 > 80 else "survived"
        rows.append(f"{1000 + patient},ward {row % 12},{int(patient % 5 > 0)},{age},{age / 9 + row % 7:.2f},{outcome}")
    (folder / "visits.csv").write_text("\n".join(rows) + "\n")
    for number in range(24):
        wide = pattern((8, 16, 3), number, 151)
        wide[:, : 4 + 8 * (number % 2)] += 100
        mask = np.zeros((12, 20), np.uint8)
        mask[number % 8 : number % 8 + 4, 2:9] = 255
        files = {f"images/{'ab'[number % 2]}": wide, "scans/masks": mask}
        for place, pixels in (files | {"scans/images": pattern(mask.shape, number, 101) + mask // 2}).items():
            (folder / place).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / place / f"{number}.png")
    pairs = ({"prompt": f"{n} is ", "completion": ("even ", "odd ")[n % 2] * (1 + n % 12)} for n in range(30))
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return folder
