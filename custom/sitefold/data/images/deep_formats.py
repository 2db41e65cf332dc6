"""The true values of ordinary formats above 8 bits. Pillow cuts colour to 8, rescales grey, and opens few TIFFs."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from sitefold.data.images.decoding import Unreadable, check_size, volume
from sitefold.data.images.intensity import Scan

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TAG = ExifTags.Base
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_THUMBNAIL_OR_MASK = 0b101


def read_deep(path: str, image: Image.Image, start: bytes, max_pixels: int) -> Scan | None:
    """None where Pillow's own pixels are right. `start` is the file's first bytes."""
    if image.format == "TIFF":
        return read_tiff(path, max_pixels) if _is_beyond_pillow(image) else None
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


def read_tiff(path: str, max_pixels: int) -> Scan:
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
