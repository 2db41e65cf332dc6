"""Decoding an image file into what a person would see: Pillow's formats, those of more than 8 bits, and DICOM."""

import io
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.images.listing import DICOM_ENDINGS, VOLUME_ENDINGS, NeedsSetup, Unreadable, Volume, reads_medical
from sitefold.data.images.preprocessing import EIGHT_BITS, ImagePreprocessing, PixelRange, check_contrast, to_shades
from sitefold.errors import InputError

EVALUATION_CROP = 224 / 256
Decoded = tuple[Image.Image, PixelRange]
_Box = tuple[float, float, float, float]  # left, top, width, height
_Framing = Callable[[int, int], _Box]  # from the upright image's width and height
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_TAG = ExifTags.Base
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_THUMBNAIL_OR_MASK = 0b101

log = logging.getLogger(__name__)


def read_files(files: Sequence[Path], data: Data) -> list[Tensor]:
    """`read_pixels` for files that a user names. It refuses those that are unreadable, or lose their contrast."""
    preprocessing, found = ImagePreprocessing.of(data), []
    for file in files:
        try:
            found.append(read_pixels(str(file), data, preprocessing, None))
        except Unreadable as reason:
            raise InputError(f"Cannot read {file} as an image: {reason}.") from None
    for note in check_contrast(np.array([one for _, one in found]), list(map(str, files)), data, whole_set=False):
        log.warning(note)
    return [pixels for pixels, _ in found]


def read_pixels(
    path: str, data: Data, preprocessing: ImagePreprocessing, seed: int | None
) -> tuple[Tensor, PixelRange]:
    """An image as uint8 HWC of the model's size: all of it, or its centre, or with a seed a random resized crop."""
    framing, flip, size = None, False, preprocessing.size
    if seed is not None:
        rng = random.Random(seed)
        framing, flip = partial(_random_box, rng), rng.random() < 0.5 and preprocessing.flip
    elif preprocessing.crop:
        framing = partial(_centre, 1.0 if preprocessing.small else EVALUATION_CROP)
    image, pixel_range = open_image(path, data, size, framing)
    pixels = torch.from_numpy(np.atleast_3d(np.array(image if preprocessing.channels == 3 else image.convert("L"))))
    if image.size == (size, size) and not flip:
        return pixels, pixel_range
    # On uint8 in channels_last, torch resizes and flips with SIMD, which Pillow does not.
    planes = functional.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    return (planes.flip(3) if flip else planes)[0].permute(1, 2, 0), pixel_range


def open_image(path: str, data: Data, size: int | None = None, framing: _Framing | None = None) -> Decoded:
    """An image or its framed part, upright and in RGB. A JPEG may come smaller, down to `size` a side."""
    if Image.MAX_IMAGE_PIXELS is not None and data.max_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = data.max_pixels
    with as_unreadable(data), open(path, "rb") as file:  # noqa: PTH123 (a Path for each small file costs time)
        image, pixel_range = _open(file, data)
        return _as_rgb(_framed(image, framing, size)), pixel_range


@contextmanager
def as_unreadable(data: Data) -> Iterator[None]:
    """Turn any error of a decoder into `Unreadable`: they raise a dozen types on damaged files."""
    try:
        yield
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more pixels than data.max_pixels = {data.max_pixels:,}") from None
    except UnidentifiedImageError:
        raise Unreadable("it is empty, damaged, or in a format that Sitefold does not read") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise Unreadable(" ".join(reason.split()).rstrip(".")) from None


def check_size(width: int, height: int, data: Data) -> None:
    """Refuse an image above `data.max_pixels`, before it is decoded."""
    if width * height > data.max_pixels:
        raise Unreadable(f"it has more pixels than data.max_pixels = {data.max_pixels:,} ({width:,} × {height:,})")


def _open(file: BinaryIO, data: Data) -> Decoded:
    start = file.read(132) if reads_medical(data) else b""
    if start[128:] == b"DICM":  # before Pillow, since DICOM may begin as a TIFF does
        return _read_dicom(file, data)
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            return _read_tiff(file.name, data)
        if file.name.lower().endswith(VOLUME_ENDINGS):
            raise Volume("by its name") from None
        if start and file.name.lower().endswith(DICOM_ENDINGS):  # old files have no mark
            return _read_dicom(file, data)
        raise
    check_size(image.width, image.height, data)
    deep = _read_deep(Path(file.name), image, start, data) if start else None
    return deep or (image, EIGHT_BITS)


def _framed(image: Image.Image, framing: _Framing | None, size: int | None) -> Image.Image:
    if image.format == "TIFF":
        image.load()  # which turns it upright
    width, height = image.size[::-1] if image.getexif().get(_TAG.Orientation) in (5, 6, 7, 8) else image.size
    left, top, box_width, box_height = framing(width, height) if framing else (0, 0, width, height)
    surplus = min(box_width, box_height) / size if size else 1
    if surplus >= 2:
        image.draft(None, (math.ceil(image.width / surplus), math.ceil(image.height / surplus)))
    image.info.pop("exif", None)  # or Pillow would write it anew, which fails on some cameras' tags
    ImageOps.exif_transpose(image, in_place=True)
    across, down = image.width / width, image.height / height
    columns, lines = max(1, round(box_width * across)), max(1, round(box_height * down))
    x, y = min(round(left * across), image.width - columns), min(round(top * down), image.height - lines)
    return image.crop((x, y, x + columns, y + lines))


def _centre(fraction: float, width: int, height: int) -> _Box:
    side = min(width, height) * fraction
    return (width - side) / 2, (height - side) / 2, side, side


def _random_box(rng: random.Random, width: int, height: int) -> _Box:
    """The usual ImageNet crop. Unlike torchvision's it is known before decoding, so that a JPEG can decode smaller."""
    for _ in range(10):
        area, ratio = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        box_width, box_height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if box_width <= width and box_height <= height:
            return rng.uniform(0, width - box_width), rng.uniform(0, height - box_height), box_width, box_height
    return _centre(1.0, width, height)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # only without `Rules.medical_images`
        values = np.nan_to_num(np.asarray(image, np.float32)) / (1.0 if image.mode == "F" else 65535.0)
        image = Image.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))
    if image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        from PIL import ImageCms

        if (profile := ImageCms.getOpenProfile(io.BytesIO(inks))).profile.xcolor_space == "CMYK":
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_values(values: NDArray, top: float | None, data: Data, inverse: bool = False, turn: int = 1) -> Decoded:
    """An 8-bit image from a file's own values. A second or fourth channel is alpha. `inverse`: zero is white."""
    values = np.atleast_3d(values)
    channels = values.shape[2]
    shades, pixel_range = to_shades(values[..., 0] if channels < 3 else values[..., :3], top, data)
    shades = np.nan_to_num(255 - shades if inverse else shades, copy=False).astype(np.uint8)
    if channels in (2, 4):
        shades = np.dstack([shades, np.rint((values[..., -1] / top).clip(0, 1) * 255).astype(np.uint8)])
    image = Image.fromarray(shades)
    image.getexif()[_TAG.Orientation] = turn
    return image, pixel_range


def _read_deep(path: Path, image: Any, start: bytes, data: Data) -> Decoded | None:
    """An image of more than 8 bits, which Pillow would cut or rescale; else None. `start` is the file's first bytes."""
    if image.format == "TIFF":
        tags = image.tag_v2
        if image.is_animated or "images=" in str(tags.get(_TAG.ImageDescription)):
            _refuse_stack(path)
        shown_as = tags.get(_TAG.PhotometricInterpretation, _BLACK_IS_ZERO)
        deep = max(tags.get(_TAG.BitsPerSample, (1,))) > 8 or max(tags.get(_TAG.SampleFormat, (1,))) > 1
        # Pillow obeys WhiteIsZero up to 8 bits, unless the samples lie in planes.
        if (deep and shown_as <= _RGB) or (shown_as == _WHITE_IS_ZERO and tags.get(_TAG.PlanarConfiguration) == 2):
            return _read_tiff(path, data)
    elif image.format == "PNG" and start[24] == 16:
        from imagecodecs import png_decode

        values = np.asarray(image) if image.mode.startswith("I") else png_decode(path.read_bytes())
        return _from_values(values, 65535, data, turn=image.getexif().get(_TAG.Orientation, 1))
    elif image.format == "PPM" and image.mode != "1":
        decoder, *_, arguments = image.tile[0]
        if image.mode == "F":
            return _from_values(np.asarray(image), 1, data)
        if image.mode == "I" or (decoder != "raw" and arguments[-1] > 255):
            from netpbmfile import NetpbmFile

            with NetpbmFile(path) as file:
                values = file.asarray().reshape(-1, file.height, file.width, file.depth)[0]
                return _from_values(values, file.maxval, data)
    elif image.format == "JPEG2000":
        from imagecodecs import jpeg2k_decode

        content = path.read_bytes()
        signed, highest_bit = divmod(content[content.index(b"\xff\x4f\xff\x51") + 42], 128)  # in the SIZ segment
        if signed or highest_bit >= 8:
            return _from_values(jpeg2k_decode(content), 2 ** (highest_bit + 1) - 1, data)
    return None


def _refuse_stack(path: Path | str) -> None:
    """Further pages of another size are a pyramid or a thumbnail. ImageJ gives a large stack one page, and a count."""
    from tifffile import TiffFile

    with TiffFile(path) as tiff:
        first, *others = (page.aspage() for page in tiff.pages[:3])
        alike = any(page.shape == first.shape and not page.subfiletype & _THUMBNAIL_OR_MASK for page in others)
        if alike or first.imagedepth > 1 or (tiff.imagej_metadata or {}).get("images", 1) > 1:
            raise Volume("a TIFF stack")


def _read_tiff(path: Path | str, data: Data) -> Decoded:
    from tifffile import TiffFile

    _refuse_stack(path)
    with TiffFile(path) as tiff:
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength, data)
        shown_as = page.tags.valueof(_TAG.PhotometricInterpretation, _BLACK_IS_ZERO)
        colours, has_alpha = 3 if shown_as == _RGB else 1, tuple(page.extrasamples) in ((1,), (2,))
        if shown_as > _RGB or page.dtype is None or page.dtype.kind == "c":
            raise Unreadable("it is a kind of TIFF that Sitefold does not read. Save it as grey or RGB")
        if page.samplesperpixel > colours + (has_alpha or colours == 3):
            raise Volume(f"a TIFF of {page.samplesperpixel} channels")
        values = page.asarray(maxworkers=1)
        values = np.atleast_3d(np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values)
        top = 1 if values.dtype.kind == "f" else 2 ** min(page.bitspersample, 16) - 1
        orientation = int(page.tags.valueof(_TAG.Orientation, 1))
        return _from_values(values[..., : colours + has_alpha], top, data, shown_as == _WHITE_IS_ZERO, orientation)


def import_pydicom() -> Any:
    """The optional package pydicom, or an error that says how to install it."""
    try:
        import pydicom.pixels
    except ImportError:
        raise NeedsSetup("it is DICOM, which needs pydicom 3: pip install --upgrade pydicom") from None
    return pydicom


def _read_dicom(file: BinaryIO, data: Data) -> Decoded:
    """One frame, in the units of its modality."""
    pydicom = import_pydicom()
    file.seek(0)
    dataset = pydicom.dcmread(file, defer_size="64 KB", force=True)  # no pixels until the header has passed
    kind = next((kind for kind in ("Pixel", "FloatPixel", "DoubleFloatPixel") if f"{kind}Data" in dataset), None)
    if not kind or "Columns" not in dataset:
        raise Unreadable("it is damaged, or DICOM with no image, such as a report or a set of contours")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise Volume(f"DICOM of {frames:,} frames")
    check_size(dataset.Columns, dataset.Rows, data)
    stored = _stored_values(dataset, pydicom)
    if stored.ndim > (2 if dataset.SamplesPerPixel == 1 else 3):
        raise Volume(f"DICOM of {len(stored):,} frames")
    shown_as = str(dataset.PhotometricInterpretation).strip().upper()
    if shown_as == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, dataset)[..., :3]
        return _from_values((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8), 255, data)
    top = 1 if stored.dtype.kind == "f" else 2 ** (dataset.BitsStored - dataset.PixelRepresentation) - 1
    if stored.ndim == 3:
        return _from_values(stored, top, data)
    # A radiograph in MONOCHROME1 must also say INVERSE: the two are one statement, and do not cancel.
    inverse = shown_as == "MONOCHROME1" or str(dataset.get("PresentationLUTShape")).strip().upper() == "INVERSE"
    values = measured = _in_modality_units(stored, dataset, pydicom)
    padding = _padding(stored, dataset, kind, rules_of(data).examines_data)
    if padding.any() and not padding.all():  # it is no measurement, and must not move a percentile
        values = np.where(padding, np.nan if values.dtype != np.uint8 else np.uint8(top if inverse else 0), values)
    return _from_values(values, top if measured is stored else None, data, inverse)


def _stored_values(dataset: Any, pydicom: Any) -> NDArray:
    """pydicom gives colour as RGB, and clears the bits above BitsStored or fills them with the sign."""
    uid = pydicom.uid
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = dataset.file_meta.TransferSyntaxUID
    # Pillow counts as a decoder of this syntax, but only reads its 8-bit kind.
    too_deep = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8 and not find_spec("libjpeg")
    try:
        return pydicom.pixels.pixel_array(dataset)
    except RuntimeError:
        if pydicom.pixels.get_decoder(syntax).is_available and not too_deep:
            raise
    raise NeedsSetup(f"it is compressed as {syntax.name}: pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg")


def _in_modality_units(stored: NDArray, dataset: Any, pydicom: Any) -> NDArray:
    """`stored` itself where the file asks for no change."""
    if dataset.get("ModalityLUTSequence"):
        return pydicom.pixels.apply_modality_lut(stored.astype(np.int64), dataset).astype(np.float32)
    holder = dataset
    for key in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):  # of enhanced CT, MR and PET
        if dataset.get(key) and (nested := dataset.get(key)[0].get("PixelValueTransformationSequence")):
            holder = nested[0]
    slope, intercept = float(holder.get("RescaleSlope") or 1), float(holder.get("RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def _padding(stored: NDArray, dataset: Any, kind: str, examines: bool) -> NDArray[np.bool_]:
    """Which pixels lie outside the scanner's field."""
    ends = [dataset.get(f"{kind}Padding{end}") for end in ("Value", "RangeLimit")]
    if ends[0] in (None, b"") or (not examines and (stored.dtype == np.uint8 or not isinstance(ends[0], int))):
        return np.zeros(1, np.bool_)
    ends = [int.from_bytes(end, "little") if isinstance(end, bytes) else end for end in ends if end not in (None, b"")]
    if examines and kind == "Pixel":  # tools rewrite -2000 as 63536: take the bits as the pixels' own are taken
        bits, signed = min(dataset.BitsStored, 16), dataset.PixelRepresentation
        spans = [2 ** (bits if 0 <= end < 2**bits else 16) for end in ends]
        ends = [(end + signed * span // 2) % span - signed * span // 2 for end, span in zip(ends, spans, strict=True)]
        if max(map(abs, ends)) >= 2 ** (dataset.BitsStored - signed):  # such pixels have lost their high bits
            stored = import_pydicom().pixels.pixel_array(dataset, correct_unused_bits=False)
    return (stored >= min(ends)) & (stored <= max(ends))
