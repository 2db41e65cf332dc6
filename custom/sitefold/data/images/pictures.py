"""Decoding one image file into the picture that a person would see."""

import io
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from sitefold.config.schema import Data
from sitefold.data.images.decoding import Decoding, Reading, Scan, Unreadable, check_size, judge, to_shades, volume
from sitefold.data.images.dicom import read_dicom
from sitefold.data.images.listing import DICOM_ENDINGS, HEADER_BYTES, VOLUME_ENDINGS, has_dicom_mark
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.errors import InputError

Box = tuple[float, float, float, float]  # left, top, width, height
Framing = Callable[[int, int], Box]  # from the upright picture's width and height

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
EVALUATION_CROP = 224 / 256
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TAG = ExifTags.Base
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_THUMBNAIL_OR_MASK = 0b101

log = logging.getLogger(__name__)


def open_picture(path: str, data: Data, size: int | None = None) -> tuple[Image.Image, Reading]:
    """The whole picture, upright and in RGB. A `size` of 1 is the cheapest check that the file is not cut short."""
    return _decode(path, _whole, size, Decoding.of(data), data.max_pixels)


def read_files(files: Sequence[Path], recipe: ImagePreprocessing, max_pixels: int) -> list[Tensor]:
    """`read_picture` for files that a user names. It refuses those that are unreadable, or lose their contrast."""
    found = []
    for file in files:
        try:
            found.append(read_picture(str(file), recipe, max_pixels))
        except Unreadable as reason:
            raise InputError(f"Cannot read {file} as an image: {reason}.") from None
    readings = np.array([reading for _, reading in found])
    for note in judge(readings, list(map(str, files)), recipe.decoding, whole_set=False):
        log.warning(note)
    return [pixels for pixels, _ in found]


def read_picture(
    path: str, recipe: ImagePreprocessing, max_pixels: int, seed: int | None = None
) -> tuple[Tensor, Reading]:
    """uint8 HWC of the recipe's size: all of it or, with `crop`, its centre or, with a seed, a random resized crop."""
    framing: Framing = partial(_centre, 1.0 if recipe.small else EVALUATION_CROP) if recipe.crop else _whole
    flip = False
    if seed is not None:
        rng = random.Random(seed)
        framing, flip = partial(_random_box, rng), rng.random() < 0.5 and recipe.flip
    picture, reading = _decode(path, framing, recipe.size, recipe.decoding, max_pixels)
    mode = "RGB" if recipe.channels == 3 else "L"
    pixels = torch.from_numpy(np.atleast_3d(np.array(picture if picture.mode == mode else picture.convert(mode))))
    if picture.size == (recipe.size, recipe.size) and not flip:
        return pixels, reading
    # On uint8 in channels_last, torch resizes and flips with SIMD, which Pillow does not.
    planes = functional.interpolate(pixels[None].permute(0, 3, 1, 2), recipe.size, mode="bilinear", antialias=True)
    return (planes.flip(3) if flip else planes)[0].permute(1, 2, 0), reading


def _decode(
    path: str, framing: Framing, size: int | None, decoding: Decoding, max_pixels: int
) -> tuple[Image.Image, Reading]:
    """The framed part in RGB, at no less than `size` a side where the file has that much."""
    if Image.MAX_IMAGE_PIXELS is not None and max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels
    with as_unreadable(max_pixels), open(path, "rb") as file:  # noqa: PTH123 (a Path for each small file costs time)
        opened = _open(path, file, decoding, max_pixels) if decoding.medical else _open_with_pillow(file, max_pixels)
        image, reading = _picture_of(opened, decoding) if isinstance(opened, Scan) else (opened, Reading())
        return _as_rgb(_framed(image, framing, size)), reading


@contextmanager
def as_unreadable(max_pixels: int) -> Iterator[None]:
    """Turn any error of a decoder into `Unreadable`: they raise a dozen types on damaged files."""
    try:
        yield
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more pixels than data.max_pixels = {max_pixels:,}") from None
    except UnidentifiedImageError:
        raise Unreadable("it is empty, damaged, or in a format that Sitefold does not read") from None
    except Exception as error:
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
        if start.startswith(_TIFF_STARTS):
            return _read_tiff(path, max_pixels)
        if path.lower().endswith(VOLUME_ENDINGS):
            raise volume("by its name") from None
        if not path.lower().endswith(DICOM_ENDINGS):
            raise
        file.seek(0)
        return read_dicom(file, max_pixels, decoding.all_padding)
    return _read_deep(path, image, start, max_pixels) or image


def _open_with_pillow(file: BinaryIO, max_pixels: int) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    check_size(image.width, image.height, max_pixels)
    return image


def _picture_of(scan: Scan, decoding: Decoding) -> tuple[Image.Image, Reading]:
    shades, reading = to_shades(scan, decoding)
    if scan.alpha is not None:
        shades = np.dstack([shades, np.rint((scan.alpha / scan.top).clip(0, 1) * 255).astype(np.uint8)])
    image = Image.fromarray(shades)
    image.getexif()[_TAG.Orientation] = scan.orientation
    return image, reading


def _framed(image: Image.Image, framing: Framing, size: int | None) -> Image.Image:
    if image.format == "TIFF":
        image.load()  # which turns it upright
    orientation = image.getexif().get(_TAG.Orientation, 1)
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
    if image.mode == "F" or image.mode.startswith("I"):  # only without `Rules.medical_images`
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


def _read_deep(path: str, image: Image.Image, start: bytes, max_pixels: int) -> Scan | None:
    """The values above 8 bits, which Pillow cuts or rescales; else None. `start` is the file's first bytes."""
    if image.format == "TIFF":
        return _read_tiff(path, max_pixels) if _is_beyond_pillow(image) else None
    if image.format == "PNG" and start[24] == 16:
        from imagecodecs import png_decode

        values = np.asarray(image) if image.mode.startswith("I") else png_decode(Path(path).read_bytes())
        return _with_alpha(values, 65535, orientation=image.getexif().get(_TAG.Orientation, 1))
    if image.format == "PPM":
        return _read_netpbm(path, image)
    if image.format == "JPEG2000":
        return _read_jpeg_2000(path)
    return None


def _is_beyond_pillow(image: Image.Image) -> bool:
    tags = image.tag_v2  # type: ignore[attr-defined]
    if image.is_animated or "images=" in str(tags.get(_TAG.ImageDescription)):  # type: ignore[attr-defined]
        _refuse_stack(image.fp.name)  # type: ignore[attr-defined]
    shown_as = tags.get(_TAG.PhotometricInterpretation)
    deep = max(tags.get(_TAG.BitsPerSample, (1,))) > 8 or max(tags.get(_TAG.SampleFormat, (1,))) > 1
    # Pillow obeys WhiteIsZero up to 8 bits, unless the samples lie in planes.
    in_planes = shown_as == _WHITE_IS_ZERO and tags.get(_TAG.PlanarConfiguration) == 2
    return (deep and shown_as in (None, _WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)) or in_planes


def _refuse_stack(path: str) -> None:
    """Further pages of another size are a pyramid or a thumbnail. ImageJ gives a large stack one page, and a count."""
    from tifffile import TiffFile

    with TiffFile(path) as tiff:
        first, *others = (page.aspage() for page in tiff.pages[:3])
        alike = any(page.shape == first.shape and not page.subfiletype & _THUMBNAIL_OR_MASK for page in others)
        if alike or first.imagedepth > 1 or (tiff.imagej_metadata or {}).get("images", 1) > 1:
            raise volume("a TIFF stack")


def _read_tiff(path: str, max_pixels: int) -> Scan:
    from tifffile import TiffFile

    _refuse_stack(path)
    with TiffFile(path) as tiff:
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength, max_pixels)
        shown_as = page.tags.valueof(_TAG.PhotometricInterpretation, _BLACK_IS_ZERO)
        colours = 3 if shown_as == _RGB else 1
        has_alpha = tuple(page.extrasamples) in ((1,), (2,))
        if shown_as > _RGB or page.dtype is None or page.dtype.kind == "c":
            raise Unreadable("it is a kind of TIFF that Sitefold does not read. Save it as grey or RGB")
        if page.samplesperpixel > colours + (has_alpha or colours == 3):
            raise volume(f"a TIFF of {page.samplesperpixel} channels")
        values = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        if colours == 3 and not has_alpha:
            values = values[..., :3]
        top = 1 if values.dtype.kind == "f" else 2 ** min(page.bitspersample, 16) - 1
        return _with_alpha(values, top, shown_as == _WHITE_IS_ZERO, int(page.tags.valueof(_TAG.Orientation, 1)))


def _read_netpbm(path: str, image: Image.Image) -> Scan | None:
    if image.mode == "F":
        return Scan(np.asarray(image), 1)
    decoder, *_, arguments = image.tile[0]  # type: ignore[attr-defined]
    if image.mode == "1" or (image.mode != "I" and (decoder == "raw" or arguments[-1] <= 255)):
        return None
    from netpbmfile import NetpbmFile

    with NetpbmFile(path) as file:
        return _with_alpha(file.asarray().reshape(-1, file.height, file.width, file.depth)[0], file.maxval)


def _read_jpeg_2000(path: str) -> Scan | None:
    content = Path(path).read_bytes()
    signed, highest_bit = divmod(content[content.index(b"\xff\x4f\xff\x51") + 42], 128)  # in the SIZ segment
    if highest_bit < 8 and not signed:
        return None
    from imagecodecs import jpeg2k_decode

    return _with_alpha(jpeg2k_decode(content), 2 ** (highest_bit + 1) - 1)


def _with_alpha(values: NDArray, top: float, zero_is_white: bool = False, orientation: int = 1) -> Scan:
    """A second or a fourth channel is alpha."""
    values = np.atleast_3d(values)
    channels = values.shape[2]
    alpha = values[..., -1] if channels in (2, 4) else None
    return Scan(values[..., 0] if channels < 3 else values[..., :3], top, zero_is_white, alpha, orientation)
