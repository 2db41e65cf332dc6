"""Decoding one image file into the picture that a person would see."""

import io
import math
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from sitefold.data.images.recipe import Recipe

Box = tuple[float, float, float, float]  # left, top, width, height
Framing = Callable[[int, int], Box]  # from the upright picture's width and height

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_EVALUATION_CROP = 224 / 256


class Unreadable(Exception):
    """Its message is the reason, without the file's name."""


def read_picture(path: str, recipe: Recipe, max_pixels: int, seed: int | None = None) -> Tensor:
    """uint8 HWC of the recipe's size: the centre or, with a seed, a random resized crop that may be flipped."""
    framing: Framing = partial(_centre, 1.0 if recipe.small else _EVALUATION_CROP)
    flip = False
    if seed is not None:
        rng = random.Random(seed)
        framing, flip = partial(_random_box, rng), rng.random() < 0.5
    picture = _decode(path, framing, recipe.size, max_pixels)
    mode = "RGB" if recipe.channels == 3 else "L"
    pixels = torch.from_numpy(np.atleast_3d(np.array(picture if picture.mode == mode else picture.convert(mode))))
    if picture.size == (recipe.size, recipe.size) and not flip:
        return pixels
    # On uint8 in channels_last, torch resizes and flips with SIMD, which Pillow does not.
    planes = functional.interpolate(pixels[None].permute(0, 3, 1, 2), recipe.size, mode="bilinear", antialias=True)
    return (planes.flip(3) if flip else planes)[0].permute(1, 2, 0)


def check_picture(path: str, max_pixels: int) -> None:
    """Decode the whole file as cheaply as it allows: a header alone would not show that it is cut short."""
    _decode(path, partial(_centre, 1.0), 1, max_pixels)


def _decode(path: str, framing: Framing, size: int, max_pixels: int) -> Image.Image:
    """The framed part in RGB, at no less than `size` a side where the file has that much."""
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    too_large = f"it has more pixels than data.max_pixels = {max_pixels:,}"
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > max_pixels:
                raise Unreadable(f"{too_large} ({image.width:,} × {image.height:,})")
            return _as_rgb(_framed(image, framing, size))
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(too_large) from None
    except UnidentifiedImageError:
        raise Unreadable("it is empty, damaged, or in a format that Sitefold does not read") from None
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def _framed(image: Image.Image, framing: Framing, size: int) -> Image.Image:
    if image.format == "TIFF":
        image.load()  # which turns it upright
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    width, height = image.size[::-1] if orientation in (5, 6, 7, 8) else image.size
    left, top, box_width, box_height = framing(width, height)
    surplus = min(box_width, box_height) / size
    if surplus >= 2:
        image.draft(None, (math.ceil(image.width / surplus), math.ceil(image.height / surplus)))
    image.info.pop("exif", None)  # or Pillow would write it anew, which fails on some cameras' tags
    ImageOps.exif_transpose(image, in_place=True)
    across, down = image.width / width, image.height / height
    columns, lines = max(1, round(box_width * across)), max(1, round(box_height * down))
    x, y = min(round(left * across), image.width - columns), min(round(top * down), image.height - lines)
    return image.crop((x, y, x + columns, y + lines))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, np.float32)) / (1.0 if image.mode == "F" else 65535.0)
        image = Image.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        inks, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        if ImageCms.getOpenProfile(inks).profile.xcolor_space == "CMYK":
            inks.seek(0)
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _centre(fraction: float, width: int, height: int) -> Box:
    side = min(width, height) * fraction
    return (width - side) / 2, (height - side) / 2, side, side


def _random_box(rng: random.Random, width: int, height: int) -> Box:
    """The usual ImageNet crop: 8% to all of the area, with sides between 3:4 and 4:3."""
    # Not torchvision's: a box known before decoding lets a JPEG decode smaller; 1.3 times as fast in all.
    for _ in range(10):
        area, ratio = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        box_width, box_height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if box_width <= width and box_height <= height:
            return rng.uniform(0, width - box_width), rng.uniform(0, height - box_height), box_width, box_height
    return _centre(1.0, width, height)
