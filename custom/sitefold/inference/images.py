"""A line for each image."""

import sys
from argparse import Namespace
from itertools import islice
from pathlib import Path

from sitefold.data.images.listing import walk
from sitefold.errors import InputError
from sitefold.inference.saved_model import TrainedModel
from sitefold.plugins import Target


def predict(model: TrainedModel, arguments: Namespace) -> None:
    if arguments.out:
        raise InputError("--out is for a table's predictions and for masks. This run's are printed: leave it out.")
    files = image_files(arguments.files)
    for file, found in zip(files, model.predict(files), strict=True):
        if model.task.target in (Target.VALUES, Target.EVENT):
            line = ", ".join(f"{found[name]:.6g}" for name in model.schema.classes or map(str, range(len(found))))
        elif model.task.target == Target.FLAGS:
            held = sorted(name for name, probability in found.items() if probability >= 0.5)
            line = f"{'|'.join(held) or 'no label'} ({_likeliest(found, max(arguments.top, len(held)))})"
        else:
            line = _likeliest(found, arguments.top)
        print(f"{file}: {line}")


def image_files(given: list[Path]) -> list[Path]:
    """These files, and the images under these folders."""
    return [file for path in given for file in (_images_under(path) if path.is_dir() else [path])]


def _images_under(folder: Path) -> list[Path]:
    tree = walk(folder)
    for note in tree.notes:
        print(f"Note: {note}", file=sys.stderr)
    if not tree.files:
        raise InputError(f"{folder} holds no images. Give image files, or a folder that has some.")
    return [folder / file for file in tree.files]


def _likeliest(found: dict[str, float], count: int) -> str:
    return ", ".join(f"{name} {probability:.1%}" for name, probability in islice(found.items(), count))
