"""A PNG file of class numbers for each image."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sitefold.data.images.listing import stem_of
from sitefold.data.images.pictures import open_picture
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.masks.folder import stretched
from sitefold.data.names import counted, folded
from sitefold.data.source import prepare_files
from sitefold.errors import InputError
from sitefold.files import replacing
from sitefold.inference.images import image_files
from sitefold.inference.saved_model import TrainedModel
from sitefold.tasks.segment import predicted_mask

_MARK = ("Software", "sitefold predict")


def predict(model: TrainedModel, arguments: Namespace) -> None:
    data, out = model.settings.data, arguments.out
    if not out or out.is_file() or (out.suffix.lower() == ".png" and not out.is_dir()):
        raise InputError("This run predicts masks, one file for each image. Give a folder for them with --out DIR.")
    files = list(dict.fromkeys(image_files(arguments.files)))
    prepare_files(data.model_copy(update={"image_size": 1}), files)  # refuses a bad one before any mask is written
    recipe, mark = ImagePreprocessing.of(data), PngInfo()
    mark.add_text(*_MARK)
    for file, target in _targets(files, out).items():
        picture, _ = open_picture(str(file), data)
        pixels = torch.tensor(stretched(picture, recipe.size)).unsqueeze(0)
        shares = model.outputs(recipe.inputs(pixels, np.zeros(1, np.int64), None))
        mask = Image.fromarray(predicted_mask(shares[0], picture.height, picture.width).numpy())
        mask.putpalette(_palette())
        with replacing(target) as scratch:
            mask.save(scratch, "PNG", pnginfo=mark)
    print(f"Wrote {counted(len(files), 'mask')} to {out}: each pixel is its class's number, and 0 the background.")


def _targets(files: list[Path], out: Path) -> dict[Path, Path]:
    """All are checked before any is written. Only an earlier prediction is replaced, never an image or a true mask."""
    targets = {file: out / f"{stem_of(file.name)}.png" for file in files}
    inputs, first_with = {file.resolve() for file in files}, dict[str, Path]()
    for file, target in targets.items():
        if (first := first_with.setdefault(folded(target.name), file)) != file:
            raise InputError(f"{first} and {file} would both give {target}. Predict them into different folders.")
        if target.resolve() in inputs or (target.exists() and not _is_prediction(target)):
            raise InputError(f"The mask of {file} would overwrite {target}. Give another folder with --out.")
    return targets


def _is_prediction(file: Path) -> bool:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return _MARK in image.info.items()
    except OSError:
        return False


def _palette() -> bytes:
    """So that a viewer shows them: class 1 is white, and the others are far apart in colour."""
    numbers = np.arange(2, 256)[:, None]
    return bytes([0, 0, 0, 255, 255, 255]) + (64 + numbers * [97, 53, 151] % 192).astype(np.uint8).tobytes()
