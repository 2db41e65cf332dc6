"""Finding the image files under a folder, and leaving out what is hidden or litter."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from sitefold.data.images.decoding import VOLUME_CURE
from sitefold.data.names import counted, some_of
from sitefold.errors import InputError

DICOM_ENDINGS = (".dcm", ".dicom", ".ima")
VOLUME_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".mgh", ".mnc", ".hdr")
HEADER_BYTES = 132
# Formats that cannot be read are here too, so that such pictures are named instead of passed over.
PICTURE_ENDINGS = (
    *(".jpg", ".jpeg", ".png", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
)
IMAGE_ENDINGS = (*PICTURE_ENDINGS, *DICOM_ENDINGS)
DEEPEST_FOLDER = 100
_HIDDEN_STARTS = (".", "~$")
_LITTER = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found", "paxheader"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "pax_global_header"),
}


@dataclass
class Tree:
    """Paths are relative to the root, with forward slashes, and in an order that no file system changes."""

    images: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # each folder's parts, to its own images
    others: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def walk(root: Path, medical: bool = True) -> Tree:
    """`medical` is `Decoding.medical`: a run that began without DICOM files goes on without them."""
    tree = Tree()
    _visit(root, (), frozenset(), tree, medical)
    if volumes := [file for file in tree.others if file.lower().endswith(VOLUME_ENDINGS)]:
        found = f"{counted(len(volumes), 'volume')} ({some_of(volumes, 3)})"
        if not any(tree.images.values()):
            raise InputError(f"{root} holds no images, but {found}. {VOLUME_CURE}.")
        tree.notes.append(f"Not used: {found}. {VOLUME_CURE}.")
    return tree


def has_dicom_mark(start: bytes) -> bool:
    return start[HEADER_BYTES - 4 : HEADER_BYTES] == b"DICM"


def _is_dicom(path: Path) -> bool:
    """Scanners write names such as IM0001, or an identifier with dots in it."""
    name = path.name.lower()
    if name.endswith(DICOM_ENDINGS):
        return True
    if name == "dicomdir" or ("." in name and not name.rpartition(".")[2].isdigit()) or not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        with path.open("rb") as file:
            return has_dicom_mark(file.read(HEADER_BYTES))
    except OSError:
        return False


def _dicom_among(others: list[str], images: list[str], folder: Path) -> set[str]:
    """Not those that lie beside a copy in another format, or one picture could be both trained on and scored."""
    copied = {image.rpartition(".")[0] for image in images} if others else set()
    return {
        file
        for file in others
        if file not in copied
        and not (file.lower().endswith(DICOM_ENDINGS) and file.rpartition(".")[0] in copied)
        and _is_dicom(folder / file.rpartition("/")[2])
    }


def _visit(folder: Path, parts: tuple[str, ...], ancestors: frozenset[Path], tree: Tree, medical: bool) -> None:
    real = folder.resolve()
    if real in ancestors:  # a link back up
        return
    if len(parts) > DEEPEST_FOLDER:
        top = folder.parents[len(parts) - 2]
        raise InputError(f"The folders in {top} are nested more than {DEEPEST_FOLDER} deep, the limit. Flatten them.")
    prefix = "".join(f"{part}/" for part in parts)
    images, others, folders = [], [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                lower = name.lower()
                if name.startswith(_HIDDEN_STARTS) or lower in _LITTER:
                    continue
                if entry.is_dir():
                    folders.append(name)
                elif lower.endswith(PICTURE_ENDINGS):
                    images.append(prefix + name)
                else:
                    others.append(prefix + name)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from None
    dicom = _dicom_among(others, images, folder) if medical else set()
    tree.images[parts] = sorted([*images, *dicom])
    tree.others += sorted(file for file in others if file not in dicom)
    for name in sorted(folders):
        _visit(folder / name, (*parts, name), ancestors | {real}, tree, medical)
