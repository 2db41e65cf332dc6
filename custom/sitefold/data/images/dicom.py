"""One DICOM frame, in the units of its modality."""

from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from sitefold.data.images.decoding import Refused, Unreadable, check_size, volume
from sitefold.data.images.intensity import Scan

_PIXEL_KEYS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_dicom(file: BinaryIO, max_pixels: int) -> Scan:
    try:
        import pydicom
        from pydicom.pixels import apply_color_lut
    except ImportError:
        raise Refused("it is DICOM, which needs pydicom 3: pip install --upgrade pydicom") from None

    # Old files have no preamble. The pixels stay on disk until the header has passed.
    dataset = pydicom.dcmread(file, defer_size="64 KB", force=True)
    if "Columns" not in dataset or not any(key in dataset for key in _PIXEL_KEYS):
        raise Unreadable("it is damaged, or DICOM with no image, such as a report or a set of contours")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise volume(f"DICOM of {frames:,} frames")
    check_size(dataset.Columns, dataset.Rows, max_pixels)
    stored = _stored_values(dataset)
    if stored.ndim > (2 if dataset.SamplesPerPixel == 1 else 3):
        raise volume(f"DICOM of {len(stored):,} frames")
    shown_as = str(dataset.PhotometricInterpretation).strip().upper()
    if shown_as == "PALETTE COLOR":
        colours = apply_color_lut(stored, dataset)[..., :3]
        return Scan((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8), 255)
    top = 1 if stored.dtype.kind == "f" else 2 ** (dataset.BitsStored - dataset.PixelRepresentation) - 1
    if stored.ndim == 3:
        return Scan(stored, top)
    # A radiograph in MONOCHROME1 must also say INVERSE: the two are one statement, and do not cancel.
    inverse = shown_as == "MONOCHROME1" or str(dataset.get("PresentationLUTShape")).strip().upper() == "INVERSE"
    measured = _in_modality_units(stored, dataset)
    values = stored if measured is None else measured
    return Scan(_without_padding(values, stored, dataset), top if measured is None else None, inverse)


def _stored_values(dataset: Any) -> NDArray:
    """pydicom gives colour as RGB, and clears the bits above BitsStored or fills them with the sign."""
    from pydicom import uid
    from pydicom.pixels import get_decoder, pixel_array

    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        return pixel_array(dataset)
    except RuntimeError:
        # Pillow counts as a decoder of this syntax, but only reads its 8-bit kind.
        too_deep = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8 and not find_spec("libjpeg")
        if get_decoder(syntax).is_available and not too_deep:
            raise
    packages = (
        "pylibjpeg pylibjpeg-openjpeg" if syntax in uid.JPEG2000TransferSyntaxes else "pylibjpeg pylibjpeg-libjpeg"
    )
    packages = "pyjpegls" if syntax in uid.JPEGLSTransferSyntaxes else packages
    raise Refused(f"it is DICOM compressed as {syntax.name}, which needs a decoder: pip install {packages}")


def _in_modality_units(stored: NDArray, dataset: Any) -> NDArray | None:
    """None where the file asks for no change."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored.astype(np.int64), dataset).astype(np.float32)
    holder = dataset
    for key in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):  # of enhanced CT, MR and PET
        if dataset.get(key) and (nested := dataset.get(key)[0].get("PixelValueTransformationSequence")):
            holder = nested[0]
    slope, intercept = float(holder.get("RescaleSlope") or 1), float(holder.get("RescaleIntercept") or 0)
    return None if (slope, intercept) == (1, 0) else stored * slope + intercept


def _without_padding(values: NDArray, stored: NDArray, dataset: Any) -> NDArray:
    """What lies outside the scanner's field is no measurement, and must not move a percentile."""
    first, last = dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")
    if not isinstance(first, int) or values.dtype == np.uint8:
        return values
    low, high = sorted((first, last if isinstance(last, int) else first))
    padding = (stored >= low) & (stored <= high)
    return np.where(padding, np.nan, values) if padding.any() and not padding.all() else values
