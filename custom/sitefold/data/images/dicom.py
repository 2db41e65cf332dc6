"""One DICOM frame, in the units of its modality, and whose it is."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.images.cache import read_numbers
from sitefold.data.images.decoding import Refused, Scan, Unreadable, check_size, volume
from sitefold.data.images.listing import PICTURE_ENDINGS, Tree
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.splits import Identities, hash_names
from sitefold.data.tables import TABLE_ENDINGS
from sitefold.errors import InputError

PATIENT_TAGS = ("PatientID", "PatientName", "StudyInstanceUID", "SeriesInstanceUID")  # the surest first
_PLACEHOLDER = re.compile(r"(?i)[\W_]*(anon(ym(ous|i[sz]ed)?)?|de-?identified|removed|unknown|none|n/?a|)[\W_]*")
_PIXEL_KEYS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def dicom_patients(root: Path, files: list[str], is_test: NDArray[np.bool_], data: Data) -> Identities | None:
    """Each file's patient, by the first of `PATIENT_TAGS` that it has. None where no file tells, or the job does."""
    if data.group is not None or not rules_of(data).examines_data:
        return None
    tags = _tags_of(root, files)
    told = tags[tags.any(1)]
    tags[:, (told == told[:1]).all(0)] = 0  # one value in every file is an anonymiser's placeholder
    if not tags.any():
        return None
    tag, patients = (tags != 0).argmax(1), _by_surest(tags, files)
    torn = np.flatnonzero(is_test & np.isin(patients, patients[~is_test]))
    if len(torn := torn[np.sort(np.unique(patients[torn], return_index=True)[1])]):
        named = [
            f"{PATIENT_TAGS[tag[row]]} {_read_patient(f'{root}/{files[row]}')[tag[row]]!r} in {files[row]}"
            for row in torn[:3]
        ]
        raise InputError(
            f"{root}: both the training and the test data have DICOM files of {counted(len(torn), 'patient')}, such as "
            f"{some_of(named)}. Put each on one side, or remove the split so that whole patients are held out. If the "
            "files do not tell patients apart, name a label table's column in data.group, or set data.group = false."
        )
    return patients


def find_patients_of(root: Path, files: list[str], data: Data) -> Identities | None:
    """Each image's patient, by its DICOM tags or a table beside it, whatever `data.group` and `data.labels` say."""
    if (tags := _tags_of(root, files)).any():
        return _by_surest(tags, files)
    tree = Tree({(): files}, [file.name for file in root.iterdir()])
    if not (names := sorted(filter(None, {data.labels, *tree.tables(TABLE_ENDINGS)}))):
        return None
    from sitefold.data.images.label_tables import patients_by_file  # only a table needs polars

    found = patients_by_file(root, tree, names, data)
    return np.array([found.get(file, 0) for file in files]) if found else None


def _by_surest(tags: Identities, files: list[str]) -> Identities:
    tag = (tags != 0).argmax(1)
    patients = np.where(tags.any(1), tags[np.arange(len(files)), tag], hash_names(files))
    for place in range(1, len(PATIENT_TAGS)):  # a file with no ID belongs to whoever has its name, study or series
        named_by = {tags[row, place]: patients[row] for row in np.flatnonzero((tag < place) & (tags[:, place] != 0))}
        for row in np.flatnonzero(tag == place):
            patients[row] = named_by.get(tags[row, place], patients[row])
    return patients


def _tags_of(root: Path, files: list[str]) -> Identities:
    tags = np.zeros((len(files), len(PATIENT_TAGS)), np.int64)
    if dicom := [row for row, file in enumerate(files) if not file.lower().endswith(PICTURE_ENDINGS)]:
        tags[dicom] = read_numbers(root, [files[row] for row in dicom], "patients", len(PATIENT_TAGS), _patient_numbers)
    return tags


def _patient_numbers(path: str) -> list[int]:
    values = _read_patient(path)
    return (hash_names(map(name_key, values)) * [bool(value) for value in values]).tolist()


def _read_patient(path: str) -> list[str]:
    """The file's `PATIENT_TAGS`, with "" for one that says nothing."""
    read = _pydicom().dcmread
    try:
        header = read(path, stop_before_pixels=True, force=True, specific_tags=list(PATIENT_TAGS))
        values = [str(header.get(tag) or "").strip() for tag in PATIENT_TAGS]
    except Exception as error:  # pydicom raises many types on damaged files
        raise Unreadable(str(error)) from None
    return ["" if _PLACEHOLDER.fullmatch(value) else value for value in values]


def _pydicom() -> Any:
    try:
        import pydicom.pixels
    except ImportError:
        raise Refused("it is DICOM, which needs pydicom 3: pip install --upgrade pydicom") from None
    return pydicom


def read_dicom(file: BinaryIO, max_pixels: int, all_padding: bool) -> Scan:
    # Old files have no preamble. The pixels stay on disk until the header has passed.
    dataset = _pydicom().dcmread(file, defer_size="64 KB", force=True)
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
        colours = _pydicom().pixels.apply_color_lut(stored, dataset)[..., :3]
        return Scan((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8), 255)
    top = 1 if stored.dtype.kind == "f" else 2 ** (dataset.BitsStored - dataset.PixelRepresentation) - 1
    if stored.ndim == 3:
        return Scan(stored, top)
    # A radiograph in MONOCHROME1 must also say INVERSE: the two are one statement, and do not cancel.
    inverse = shown_as == "MONOCHROME1" or str(dataset.get("PresentationLUTShape")).strip().upper() == "INVERSE"
    measured = _in_modality_units(stored, dataset)
    values = stored if measured is None else measured
    padding = _padding(stored, dataset, all_padding)
    if padding.any() and not padding.all():  # it is no measurement, and must not move a percentile
        values = np.where(padding, np.nan if values.dtype != np.uint8 else np.uint8(top * inverse), values)
    return Scan(values, top if measured is None else None, inverse)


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


def _padding(stored: NDArray, dataset: Any, all_padding: bool) -> NDArray[np.bool_]:
    """Which pixels lie outside the scanner's field."""
    kind = next(key for key in _PIXEL_KEYS if key in dataset).removesuffix("Data")
    ends = [dataset.get(f"{kind}Padding{end}") for end in ("Value", "RangeLimit")]
    if ends[0] in (None, b"") or (not all_padding and (stored.dtype == np.uint8 or not isinstance(ends[0], int))):
        return np.zeros(1, np.bool_)
    ends = [int.from_bytes(end, "little") if isinstance(end, bytes) else end for end in ends if end not in (None, b"")]
    if all_padding and kind == "Pixel":  # tools rewrite -2000 as 63536: take the bits as the pixels' own are taken
        bits, signed = min(dataset.BitsStored, 16), dataset.PixelRepresentation
        spans = [2 ** (bits if 0 <= end < 2**bits else 16) for end in ends]
        ends = [(end + signed * span // 2) % span - signed * span // 2 for end, span in zip(ends, spans, strict=True)]
        if max(map(abs, ends)) >= 2 ** (dataset.BitsStored - signed):  # such pixels have lost their high bits
            stored = _pydicom().pixels.pixel_array(dataset, correct_unused_bits=False)
    return (stored >= min(ends)) & (stored <= max(ends))
