"""Decoding one image file into the picture that a person would see."""

import io
import logging
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from sitefold.data.images.decoding import Decoding, check_size, volume
from sitefold.data.images.decoding import Unreadable as Unreadable
from sitefold.data.images.deep_formats import TIFF_STARTS, read_deep, read_tiff
from sitefold.data.images.dicom import read_dicom
from sitefold.data.images.intensity import Reading, Scan, judge, to_shades
from sitefold.data.images.recipe import Recipe
from sitefold.data.images.walking import DICOM_ENDINGS, HEADER_BYTES, VOLUME_ENDINGS, has_dicom_mark
from sitefold.errors import InputError
from sitefold.settings.schema import Data

T = TypeVar("T")
Box = tuple[float, float, float, float]  # left, top, width, height
Framing = Callable[[int, int], Box]  # from the upright picture's width and height

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
EVALUATION_CROP = 224 / 256

log = logging.getLogger(__name__)


def open_picture(path: str, data: Data) -> Image.Image:
    """The whole picture, upright and in RGB. A set of files is first judged by `decode_once` or `check_files`."""
    return _decode(path, _whole, None, Decoding.of(data), data.max_pixels)[0]


def check_files(files: Sequence[Path], data: Data) -> None:
    """For files that a user names: refuse those that cannot be read, or would lose their contrast."""
    decoding = Decoding.of(data)
    _read_named(files, decoding, lambda path: (None, check_picture(path, decoding, data.max_pixels)))


def read_files(files: Sequence[Path], recipe: Recipe, max_pixels: int) -> list[Tensor]:
    """As `read_picture` with no seed, and with the refusals of `check_files`."""
    return _read_named(files, recipe.decoding, lambda path: read_picture(path, recipe, max_pixels))


def _read_named(files: Sequence[Path], decoding: Decoding, read: Callable[[str], tuple[T, Reading]]) -> list[T]:
    names, found = list(map(str, files)), []
    for name in names:
        try:
            found.append(read(name))
        except Unreadable as reason:
            raise InputError(f"Cannot read {name} as an image: {reason}.") from None
    readings = np.array([reading for _, reading in found]).reshape(-1, len(Reading._fields))
    for note in judge(readings, names, decoding, whole_set=False):
        log.warning(note)
    return [pixels for pixels, _ in found]


def check_picture(path: str, decoding: Decoding, max_pixels: int) -> Reading:
    """Decode the whole file as cheaply as it allows: a header alone would not show that it is cut short."""
    return _decode(path, _whole, 1, decoding, max_pixels)[1]


def read_picture(path: str, recipe: Recipe, max_pixels: int, seed: int | None = None) -> tuple[Tensor, Reading]:
    """uint8 HWC of the recipe's size: all of it or, with `crop`, its centre or, with a seed, a random resized crop."""
    framing: Framing = partial(_centre, 1.0 if recipe.small else EVALUATION_CROP) if recipe.crop else _whole
    flip = False
    if seed is not None:
        rng = random.Random(seed)
        framing, flip = partial(_random_box, rng), rng.random() < 0.5 and recipe.flip
    picture, reading = _decode(path, framing, recipe.size, recipe.decoding, max_pixels)
    return _resized(picture, recipe, flip), reading


def _resized(picture: Image.Image, recipe: Recipe, flip: bool) -> Tensor:
    mode = "RGB" if recipe.channels == 3 else "L"
    pixels = torch.from_numpy(np.atleast_3d(np.array(picture if picture.mode == mode else picture.convert(mode))))
    if picture.size == (recipe.size, recipe.size) and not flip:
        return pixels
    # On uint8 in channels_last, torch resizes and flips with SIMD, which Pillow does not.
    planes = functional.interpolate(pixels[None].permute(0, 3, 1, 2), recipe.size, mode="bilinear", antialias=True)
    return (planes.flip(3) if flip else planes)[0].permute(1, 2, 0)


def _decode(
    path: str, framing: Framing, size: int | None, decoding: Decoding, max_pixels: int
) -> tuple[Image.Image, Reading]:
    """The framed part in RGB, at no less than `size` a side where the file has that much."""
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path for each small file costs time)
            opened = (
                _open(path, file, decoding, max_pixels) if decoding.medical else _open_with_pillow(file, max_pixels)
            )
            image, reading = _picture_of(opened, decoding) if isinstance(opened, Scan) else (opened, Reading())
            return _as_rgb(_framed(image, framing, size)), reading
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more pixels than data.max_pixels = {max_pixels:,}") from None
    except UnidentifiedImageError:
        raise Unreadable("it is empty, damaged, or in a format that Sitefold does not read") from None
    except Exception as error:  # the decoders raise a dozen types on damaged files
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise Unreadable(" ".join(reason.split()).rstrip(".")) from None


def _open(path: str, file: BinaryIO, decoding: Decoding, max_pixels: int) -> Image.Image | Scan:
    start = file.read(HEADER_BYTES)
    file.seek(0)
    if has_dicom_mark(start):  # before Pillow, since DICOM may begin as a TIFF does
        return read_dicom(file, max_pixels, decoding.all_padding)
    try:
        image = _open_with_pillow(file, max_pixels)
    except UnidentifiedImageError:
        if start.startswith(TIFF_STARTS):
            return read_tiff(path, max_pixels)
        if path.lower().endswith(VOLUME_ENDINGS):
            raise volume("by its name") from None
        if not path.lower().endswith(DICOM_ENDINGS):
            raise
        file.seek(0)
        return read_dicom(file, max_pixels, decoding.all_padding)
    return read_deep(path, image, start, max_pixels) or image


def _open_with_pillow(file: BinaryIO, max_pixels: int) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    check_size(image.width, image.height, max_pixels)
    return image


def _picture_of(scan: Scan, decoding: Decoding) -> tuple[Image.Image, Reading]:
    shades, reading = to_shades(scan, decoding)
    if scan.alpha is not None:
        shades = np.dstack([shades, np.rint((scan.alpha / scan.top).clip(0, 1) * 255).astype(np.uint8)])
    image = Image.fromarray(shades)
    image.getexif()[ExifTags.Base.Orientation] = scan.orientation
    return image, reading


def _framed(image: Image.Image, framing: Framing, size: int | None) -> Image.Image:
    if image.format == "TIFF":
        image.load()  # which turns it upright
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    width, height = image.size[::-1] if orientation in (5, 6, 7, 8) else image.size
    left, top, box_width, box_height = framing(width, height)
    surplus = min(box_width, box_height) / size if size else 1
    if surplus >= 2:
        image.draft(None, (math.ceil(image.width / surplus), math.ceil(image.height / surplus)))
    image.info.pop("exif", None)  # or Pillow would write it anew, which fails on some cameras' tags
    ImageOps.exif_transpose(image, in_place=True)
    across, down = image.width / width, image.height / height
    columns, lines = max(1, round(box_width * across)), max(1, round(box_height * down))
    x, y = min(round(left * across), image.width - columns), min(round(top * down), image.height - lines)
    return image.crop((x, y, x + columns, y + lines))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # only in a run of version 1, which keeps this scale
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


def _whole(width: int, height: int) -> Box:
    return 0, 0, width, height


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
