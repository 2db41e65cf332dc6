"""What release 0044250 left behind, and the project that it worked on.

`regenerate.py` writes `stored/`. Nothing in `stored/` or `code/` may be edited to make a test pass.
"""

import dataclasses
import inspect
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent
STORED = HERE / "stored"
_EVERY_RUN = {"train.ranks": 1, "train.threads": 1, "train.device": "cpu", "train.steps": 4, "federation.rounds": 4}
_DIGITS = _EVERY_RUN | {"model.name": "release_model:build"}
RUNS = {
    "scaffold": _DIGITS | {"federation.strategy": "scaffold"},
    "topk": {
        **_DIGITS,
        "model.freeze": ["1"],
        "federation.strategy": "fedopt",
        "federation.compression": "topk",
        "train.keep_optimizer": True,
        "train.checkpoint_every": 3,
    },
    "holdout": {
        **_EVERY_RUN,
        "model.name": "release_model:for_colours",
        "data.name": "folder",
        "data.path": "images",
        "data.image_size": 8,
        "train.lr": 0.002,
        "train.batch_size": 8,
        "federation.strategy": "release_strategy:Souring",
    },
}


def write_project(folder, base="digits_ddp"):
    """One of the release's jobs with our code added, and images that have no test part."""
    shutil.copytree(STORED / "jobs" / base, folder / "job")
    for file in (HERE / "code").glob("*.py"):
        shutil.copy(file, folder / "job/app/custom")
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / "images" / name).mkdir(parents=True)
        for number in range(15):
            # Arithmetic, since NumPy does not promise to keep its random streams.
            pixels = (np.arange(192).reshape(8, 8, 3) + 7 * number + channel) ** 3 % 151
            pixels[..., channel] += 100
            Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / name / f"{number}.png")
    return folder


def python_surface(package):
    """Each public name and member, with its parameters where it can be called."""
    surface = {}
    for name in package.__all__:
        value = getattr(package, name)
        surface[name] = _parameters(value.__init__ if inspect.isclass(value) else value)
        if dataclasses.is_dataclass(value):
            surface |= {f"{name}.{field.name}": [] for field in dataclasses.fields(value)}
        for member in dir(value) if inspect.isclass(value) and not issubclass(value, Exception) else ():
            if not member.startswith("_"):
                surface[f"{name}.{member}"] = _parameters(getattr(value, member))
    return surface


def _parameters(value):
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [f"{p.kind.name} {p.replace(annotation=p.empty)}" for p in parameters]
