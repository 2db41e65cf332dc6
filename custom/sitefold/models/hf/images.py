"""Between Sitefold's treatment of images and an `hf:` model's `preprocessor_config.json`."""

from pathlib import Path
from typing import Any

from sitefold.data.images.pictures import EVALUATION_CROP
from sitefold.data.images.recipe import Recipe
from sitefold.messages import Preprocessing
from sitefold.settings.json_file import read_json_object

FILE = "preprocessor_config.json"


def image_preprocessing(folder: Path) -> Preprocessing:
    told = read_json_object(folder / FILE) if (folder / FILE).exists() else {}
    size = (told.get("do_center_crop", True) and told.get("crop_size")) or told.get("size")
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    mean, deviation = (told.get("image_mean"), told.get("image_std")) if told.get("do_normalize", True) else (0, 1)
    return Preprocessing(
        size=size or read_json_object(folder / "config.json").get("image_size"),
        mean=_for_each_colour(mean),
        deviation=_for_each_colour(deviation),
    )


def _for_each_colour(value: Any) -> list[float] | None:
    return [float(value)] * 3 if isinstance(value, int | float) else value


def processor_config(recipe: Recipe) -> dict[str, Any]:
    """Of a processor that takes the centre as Sitefold does. BiT's can be told each step, whatever the model."""
    side = recipe.input_size
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": side if recipe.small else round(side / EVALUATION_CROP)},
        "crop_size": {"height": side, "width": side},
        "resample": 2,  # bilinear
        "do_convert_rgb": recipe.channels == 3 or len(recipe.normalize[0]) == 3,
        "image_mean": _one_or_all(recipe.normalize[0]),
        "image_std": _one_or_all(recipe.normalize[1]),
    }


def _one_or_all(values: tuple[float, ...]) -> float | list[float]:
    return values[0] if len(values) == 1 else list(values)
