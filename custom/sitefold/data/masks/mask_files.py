"""Decoding one mask into its own values, from 0 to 255. What they mean is decided for all masks together."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from sitefold.data.images.decoding import Unreadable, check_size, volume
from sitefold.data.masks.values import MOST_UNLISTED_CLASSES, NO_COLOUR, WHITE, are_greys_areas
from sitefold.data.preprocessing import preprocessing_of
from sitefold.settings.schema import Data

_FORMATS = ("PNG", "TIFF", "GIF", "BMP", "JPEG", "PPM", "WEBP")
_PACKING = np.array([1 << 16, 1 << 8, 1], np.int32)
Values = NDArray[np.uint8]
Colours = NDArray[np.int32]  # each value's, as 0xRRGGBB; NO_COLOUR where the file has none for it


def read_mask(path: Path, data: Data) -> tuple[Values, Colours, bool]:
    """A mask's values, their colours, and whether the file's compression is lossy."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            check_size(image.width, image.height, data.max_pixels)
            if (pages := getattr(image, "n_frames", 1)) > 1:
                raise volume(f"{pages} pages")
            image.load()  # which turns a TIFF upright
            ImageOps.exif_transpose(image, in_place=True)
            read = _of_palette(image, preprocessing_of(data).version) if image.mode == "P" else _of_pixels(image)
            is_lossy_webp = image.format == "WEBP" and b"VP8L" not in path.read_bytes()  # Pillow does not tell
            return *read, is_lossy_webp or "jpeg" in str(image.info.get("compression", image.format)).lower()
    except Unreadable:
        raise
    except UnidentifiedImageError:
        raise Unreadable("it is empty, damaged, or in no format for masks, such as PNG or TIFF") from None
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def stretched(picture: Image.Image, side: int) -> NDArray[np.uint8]:
    """A mask's image at the model's size, for training and for `predict`."""
    return np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))


def count_values(values: Values, version: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The pixels of each value, and those of them whose four neighbours have it too: an edge's greys have few."""
    framed = np.pad(values, 1, "edge")
    neighbours = framed[:-2, 1:-1], framed[2:, 1:-1], framed[1:-1, :-2], framed[1:-1, 2:]
    noise = values // 16 if version > 2 else 0  # as JPEG leaves it in an area of one grey
    is_inner = np.logical_and.reduce([np.maximum(values, one) - np.minimum(values, one) <= noise for one in neighbours])
    return np.bincount(values.ravel(), minlength=256), np.bincount(values[is_inner], minlength=256)


def _of_palette(image: Image.Image, version: int) -> tuple[Values, Colours]:
    """The indices, unless the palette only packs a picture in greys, as GIF and PNG optimisers do."""
    indices, given = np.asarray(image), np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(given)] = given
    if (palette != palette[:, :1]).any():
        return indices, palette @ _PACKING
    greys, used = palette[:, 0], np.unique(indices)
    has_edges = len(used) > 2 and not are_greys_areas(*count_values(greys[indices], version))
    are_values = np.isin(greys, range(1, MOST_UNLISTED_CLASSES)).any() or np.isin(greys, (0, WHITE)).all()
    if len(np.unique(greys[used])) == len(used) and (greys[0] > 0 or has_edges or (are_values and version > 2)):
        return greys[indices], _colourless()
    return indices, palette @ _PACKING if version > 2 else _colourless()


def _of_pixels(image: Image.Image) -> tuple[Values, Colours]:
    colours = _colourless()
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), colours
    if len(image.getbands()) == 1:
        return _of_numbers(np.asarray(image)), colours
    pixels = np.asarray(image.convert("RGBA"))
    shown, alpha = pixels[..., :3] * (pixels[..., 3:] > 0), pixels[..., 3]
    paints = np.unique((shown @ _PACKING)[shown.any(2)])
    if (shown != shown[..., :1]).any():
        if len(paints) > 1:
            raise Unreadable(
                f"it is painted in {len(paints):,} colours, and does not say which is which class. "
                "Save class numbers, as a palette or greyscale PNG"
            )
        colours[WHITE] = paints[0]
        return alpha * shown.any(2), colours
    if not len(paints) and alpha.min() < alpha.max():  # painted in black on a clear ground
        return alpha, colours
    return (shown[..., 0].astype(np.int32) * alpha // WHITE).astype(np.uint8), colours


def _of_numbers(numbers: NDArray) -> Values:
    """From 16 or 32 bits. What is negative or 65,535 stands for 255."""
    values = np.where((numbers < 0) | (numbers == 65535), np.int32(WHITE), numbers)
    if not ((values <= WHITE) & (values == values.round())).all():
        raise Unreadable(
            f"its values run from {numbers.min():g} to {numbers.max():g}, and are not all class numbers. "
            "Save it in 8 bits, with class numbers or with 0 and 255"
        )
    return values.astype(np.uint8)


def _colourless() -> Colours:
    return np.full(256, NO_COLOUR, np.int32)
