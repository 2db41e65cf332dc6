"""Which image files belong together: exact copies, and the DICOM files of one patient. Each file is asked once."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from sitefold.data.identities import Identities, of_names
from sitefold.data.images.cache import read_once
from sitefold.data.images.decoding import Unreadable
from sitefold.data.images.dicom import PATIENT_TAGS, read_patient
from sitefold.data.images.walking import PICTURE_ENDINGS
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.preprocessing import preprocessing_of
from sitefold.errors import InputError
from sitefold.settings.schema import Data

_SAMPLED_BYTES = 4096
_FEWEST_PICTURES = 11


def digests_of(root: Path, files: list[str], selection: str = "") -> Identities:
    """A number for each file's content. `selection` keeps the caches of a folder's samples apart."""
    return _numbers(root, files, f"digests {selection}", 1, _digest)[:, 0]


def hold_out_identities(files: list[str], digests: Identities) -> Identities:
    """By name, with exact copies under the first one's. Not where a few pictures repeat: a class would go with one."""
    names, (_, first, copy_of) = of_names(files), np.unique(digests, return_index=True, return_inverse=True)
    return names if len(first) < _FEWEST_PICTURES else names[first[copy_of]]


def dicom_patients(root: Path, files: list[str], is_test: NDArray[np.bool_], data: Data) -> Identities | None:
    """Each file's patient, by the first of `PATIENT_TAGS` that it has. None where no file tells, or the job does."""
    dicom = [row for row, file in enumerate(files) if not file.lower().endswith(PICTURE_ENDINGS)]
    if not dicom or data.group is not None or preprocessing_of(data).version < 3:
        return None
    tags = np.zeros((len(files), len(PATIENT_TAGS)), np.int64)
    tags[dicom] = _numbers(root, [files[row] for row in dicom], "patients", len(PATIENT_TAGS), _patient)
    told = tags[tags.any(1)]
    tags[:, (told == told[:1]).all(0)] = 0  # one value in every file is an anonymiser's placeholder
    if not tags.any():
        return None
    tag = (tags != 0).argmax(1)
    patients = np.where(tags.any(1), tags[np.arange(len(files)), tag], of_names(files))
    torn = np.flatnonzero(is_test & np.isin(patients, patients[~is_test]))
    if len(torn := torn[np.sort(np.unique(patients[torn], return_index=True)[1])]):
        named = [
            f"{PATIENT_TAGS[tag[row]]} {read_patient(f'{root}/{files[row]}')[tag[row]]!r} in {files[row]}"
            for row in torn[:3]
        ]
        raise InputError(
            f"{root}: both the training and the test data have DICOM files of {counted(len(torn), 'patient')}, such as "
            f"{some_of(named)}. Put each on one side, or remove the split so that whole patients are held out. If the "
            "files do not tell patients apart, name a label table's column in data.group, or set data.group = false."
        )
    return patients


def _patient(path: str) -> list[int]:
    values = read_patient(path)
    return (of_names(map(name_key, values)) * [bool(value) for value in values]).tolist()


def _digest(path: str) -> list[int]:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each small file costs time)
            size = os.fstat(file.fileno()).st_size
            # In these formats a change anywhere shifts all later bits, or alters a checksum at the end.
            if size > 2 * _SAMPLED_BYTES and file.read(3) in (b"\xff\xd8\xff", b"\x89PN"):
                parts = [os.pread(file.fileno(), _SAMPLED_BYTES, at) for at in (size // 2, size - _SAMPLED_BYTES)]
                digest = hashlib.sha256(b"".join([b"%d" % size, *parts]))
            else:
                file.seek(0)
                digest = hashlib.sha256(file.read())
    except OSError as error:
        raise Unreadable(error.strerror) from None
    return [int.from_bytes(digest.digest()[:8], signed=True)]


def _numbers(root: Path, files: list[str], kind: str, count: int, read: Callable[[str], list[int]]) -> Identities:
    """`count` for each file; zeros for an unreadable one, which decoding will name."""
    empty = {"numbers": torch.empty(0, count, dtype=torch.int64)}
    held, unreadable = read_once(root, files, kind, empty, lambda path: [read(path)])
    numbers = np.zeros((len(files), count), np.int64)
    numbers[np.delete(np.arange(len(files)), list(unreadable))] = held["numbers"].numpy()
    return numbers
