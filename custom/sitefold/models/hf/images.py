"""An `hf:` model's image processor: reading its steps into a run, and writing a run's steps for an export."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sitefold.config.reading import read_json_object
from sitefold.data.images.pictures import EVALUATION_CROP
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.errors import InputError
from sitefold.protocol.summaries import Preprocessing

FILE = "preprocessor_config.json"
_COLOUR = (51, 102, 204)


def image_preprocessing(folder: Path, any_size: bool) -> Preprocessing:
    """The processor's size, mean and deviation, measured on flat pictures, since its file omits most of its steps."""
    config = read_json_object(folder / "config.json")
    size = config.get("image_size")
    if not any(folder.glob("*processor_config.json")) and "pretrained_cfg" not in config:  # the last is timm's
        return Preprocessing(size=size if isinstance(size, int) else None)
    black, white, colour = _processed(folder, "L" if config.get("num_channels") == 1 else "RGB")
    if black.ndim != 3 or len(black) not in (1, 3):
        raise _unsupported(folder, f"gives inputs of the shape {list(black.shape)}, which are no pictures")
    if black.shape == white.shape:  # else it keeps each picture's own size
        size = black.shape[1]
        if black.shape[2] != size and not any_size:
            cure = "If the model takes squares too, set data.image_size. Or use"
            raise _unsupported(folder, f"gives pictures of {black.shape[2]} × {size}, which are not square", cure)
    low, high = (picture[:, picture.shape[1] // 2, picture.shape[2] // 2] for picture in (black, white))
    span = high - low
    shades = (colour - low[:, None, None]) / span[:, None, None] * 255
    grey = Image.new("RGB", (1, 1), _COLOUR).convert("L").getpixel((0, 0))
    given = np.array(_COLOUR if len(low) == 3 else [grey])
    order = next((step for step in (1, -1) if np.allclose(shades, given[::step, None, None], atol=0.1)), None)
    if order is None:
        raise _unsupported(folder, "pads pictures, or does more to their colours than scale and reorder them")
    mean, deviation = ([float(f"{value:.6g}") + 0 for value in row[::order]] for row in (-low / span, 1 / span))
    return Preprocessing(size=size if isinstance(size, int) else None, mean=mean, deviation=deviation, bgr=order < 0)


def _processed(folder: Path, mode: str) -> list[NDArray]:
    """What the processor makes of a black picture, a white one of another size, and a coloured one."""
    from transformers import AutoImageProcessor

    pictures = [Image.new("RGB", (side, side), fill) for side, fill in ((64, "black"), (96, "white"), (64, _COLOUR))]
    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        inputs = [processor(one.convert(mode), return_tensors="pt") for one in pictures]
        return [one["pixel_values"][0].double().numpy() for one in inputs]
    except Exception as error:  # each processor has its own
        raise _unsupported(folder, f"gives no pixel_values here ({error!r})") from None


def _unsupported(folder: Path, reason: str, cure: str = "Use") -> InputError:
    return InputError(
        f"Sitefold cannot prepare images as the processor in {folder} does: it {reason}. "
        f'{cure} it in a loader of your own: data.name = "my_file:load".'
    )


def processor_config(steps: ImagePreprocessing) -> dict[str, Any]:
    """The config of a processor that does as the run does: BiT's, or MobileViT's to put blue first."""
    side, (mean, deviation) = steps.input_size, steps.normalize
    if steps.bgr and ({*mean}, {*deviation}) != ({0}, {1}):
        raise InputError("No processor of transformers both normalises and puts blue first, as this run does.")
    square, shorter = {"height": side, "width": side}, side if steps.small else round(side / EVALUATION_CROP)
    return {
        "image_processor_type": "MobileViTImageProcessor" if steps.bgr else "BitImageProcessor",
        "size": {"shortest_edge": shorter} if steps.crop else square,
        "crop_size": square,
        "resample": 2,  # bilinear
        "do_convert_rgb": steps.channels == 3 or len(mean) == 3,
        "image_mean": mean[0] if len(mean) == 1 else list(mean),
        "image_std": deviation[0] if len(deviation) == 1 else list(deviation),
    }
