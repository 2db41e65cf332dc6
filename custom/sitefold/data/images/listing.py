"""Finding the image files under a folder, and the classes and parts that their folders give."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from sitefold.data.base import Labels
from sitefold.data.images.decoding import VOLUME_CURE
from sitefold.data.names import PARTS, class_list, counted, name_key, some_of, spellings
from sitefold.data.splits import Identities, Indices
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import DataSummary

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
_NOT_CLASSES = ("images", "image", "imgs", "img", "test", "unlabeled", "unlabelled")
ByClass = dict[tuple[str, str], list[str]]  # a part and a class as it is spelt, to its files


@dataclass
class Tree:
    """A folder's files, relative to it, with forward slashes, and in an order that no file system changes."""

    images: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # each folder's parts, to its own images
    others: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return [file for images in self.images.values() for file in images]

    def tables(self, endings: tuple[str, ...]) -> list[str]:
        return [file for file in self.others if "/" not in file and file.lower().endswith(endings)]


def walk(root: Path, medical: bool = True) -> Tree:
    """All files but the hidden ones and litter. Without `Decoding.medical`, DICOM files are no images."""
    tree, real_paths = Tree(), dict[tuple[str, ...], Path]()
    for top, folders, names in os.walk(root, onerror=_refuse_folder, followlinks=True):
        folder, parts = Path(top), Path(top).relative_to(root).parts
        real_paths[parts] = folder.resolve()
        if any(real_paths[parts[:depth]] == real_paths[parts] for depth in range(len(parts))):  # a link back up
            folders.clear()
            continue
        if len(parts) > DEEPEST_FOLDER:
            raise InputError(
                f"The folders in {root / parts[0]} are nested more than {DEEPEST_FOLDER} deep, the limit. Flatten them."
            )
        folders[:], prefix = _without_litter(folders), "".join(f"{part}/" for part in parts)
        images, others = list[str](), list[str]()
        for name in _without_litter(names):
            (images if name.lower().endswith(PICTURE_ENDINGS) else others).append(prefix + name)
        dicom = _dicom_among(others, images, root) if medical else set()
        tree.images[parts] = sorted([*images, *dicom])
        tree.others += [file for file in others if file not in dicom]
    if volumes := [file for file in tree.others if file.lower().endswith(VOLUME_ENDINGS)]:
        found = f"{counted(len(volumes), 'volume')} ({some_of(volumes, 3)})"
        if not any(tree.images.values()):
            raise InputError(f"{root} holds no images, but {found}. {VOLUME_CURE}.")
        tree.notes.append(f"Not used: {found}. {VOLUME_CURE}.")
    return tree


def stem_of(name: str) -> str:
    """Without an image's ending. A scanner's name for a file may have dots in it, and no ending."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name


def has_dicom_mark(start: bytes) -> bool:
    return start[HEADER_BYTES - 4 : HEADER_BYTES] == b"DICM"


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it away.") from None


def _without_litter(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(_HIDDEN_STARTS) and name.lower() not in _LITTER)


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


def _dicom_among(others: list[str], images: list[str], root: Path) -> set[str]:
    """The DICOM files, but for those beside a copy in another format: one could be trained on, and one scored."""
    copied = set(map(stem_of, images)) if others else set()
    return {file for file in others if stem_of(file) not in copied and _is_dicom(root / file)}


@dataclass
class Listing:
    """Image files with their labels, the training part first."""

    files: list[str]
    labels: Indices
    is_test: NDArray[np.bool_]
    classes: list[str]
    notes: list[str] = field(default_factory=list)
    groups: Identities | None = None
    doubtful: list[str] = field(default_factory=list)  # folders taken as classes, with names such as images/
    read_targets: Callable[[str | None], Labels] | None = None  # a table's, where it says more than `labels` can

    def labels_for(self, form: str | None) -> Labels:
        if self.read_targets:
            return self.read_targets(form)
        labels = torch.from_numpy(self.labels)
        if form == Target.FLAGS:
            return Labels(torch.eye(len(self.classes))[labels], DataSummary.of(self.classes, form), unnamed=0)
        if form not in (None, Target.CLASS):
            raise InputError(f"Class folders cannot serve the task {form}. Give a label table, and set data.target.")
        return Labels(labels, DataSummary.of(self.classes))

    @classmethod
    def of(cls, by_class: ByClass, notes: list[str], known: Sequence[str]) -> "Listing":
        """`known` are the classes that the settings name."""
        if unlabelled := _unlabelled(by_class, known):
            count = counted(sum(len(by_class[entry]) for entry in unlabelled), "image")
            names = some_of([f"{name!r} in the {part} part" for part, name in unlabelled], 3)
            cure = "If it is a class, name it as the training data does, or list it in data.classes."
            notes.append(f"Taken as unlabelled, and not used: {count} ({names}). {cure}")
            by_class = {entry: by_class[entry] for entry in sorted(by_class.keys() - unlabelled)}
        if any(part == "test" for part, _ in by_class):
            if unused := sum(len(files) for (part, _), files in by_class.items() if part == "val"):
                notes.append(f"Scores come from the test images; not used: {counted(unused, 'validation image')}.")
            by_class = {(part, name): files for (part, name), files in by_class.items() if part != "val"}
        ways = spellings(name for _, name in by_class)
        merged = [" = ".join(map(repr, names)) for names in ways.values() if len(names) > 1]
        if merged:
            notes.append(f"Names taken as one class: {some_of(merged)}.")
        label_of = {key: label for label, key in enumerate(ways)}
        order = sorted(by_class, key=lambda entry: (entry[0] != "train", name_key(entry[1]), entry[1]))
        sizes = [len(by_class[entry]) for entry in order]
        return cls(
            files=[file for entry in order for file in by_class[entry]],
            labels=np.repeat(np.array([label_of[name_key(name)] for _, name in order], np.int64), sizes),
            is_test=np.repeat(np.array([part != "train" for part, _ in order], np.bool_), sizes),
            classes=class_list(name for _, name in by_class),
            notes=notes,
        )


def _unlabelled(by_class: ByClass, known: Sequence[str]) -> list[tuple[str, str]]:
    """Folders such as test/images/: in a part that shares no class with training, or named as no class would be."""
    trained = {name_key(name) for part, name in by_class if part == "train"}
    classes = trained | set(map(name_key, known))
    labelled_parts = {part for part, name in by_class if name_key(name) in classes}
    strangers = [(part, name) for part, name in by_class if trained and name_key(name) not in classes]
    return sorted(entry for entry in strangers if entry[0] not in labelled_parts or name_key(entry[1]) in _NOT_CLASSES)


def list_class_folders(tree: Tree, known: Sequence[str]) -> Listing:
    """Class folders alone, or under train/ and its siblings. Folders within a class belong to it."""
    depth = _depth_of_parts(tree)
    by_class: ByClass = {}
    homeless: list[str] = []
    for folder, images in tree.images.items():
        part, below = "train", folder
        if depth is not None:
            part, below = PARTS.get(name_key(folder[depth]), "") if len(folder) > depth else "", folder[depth + 1 :]
        if part and below:
            by_class.setdefault((part, below[0]), []).extend(images)
        else:
            homeless += images
    notes = []
    if homeless:
        notes.append(
            f"Not used, as they lie in no class folder: {counted(len(homeless), 'image')} ({some_of(homeless, 3)})."
        )
    filled = {entry: files for entry, files in by_class.items() if files}
    if empty := sorted({name for _, name in by_class} - {name for _, name in filled}):
        notes.append(f"Folders with no images are not classes: {some_of(empty)}.")
    odd = [name for part, name in filled if part == "train" and name_key(name) in _NOT_CLASSES and not known]
    return replace(Listing.of(filled, notes, known), doubtful=odd)


def _depth_of_parts(tree: Tree) -> int | None:
    """Where train/ lies: at the top, or in the one folder that unpacking an archive made. None: there is none."""
    filled = [folder for folder, images in tree.images.items() if folder and images]
    tops = {folder[0] for folder in filled}
    for depth in (0, 1) if len(tops) == 1 else (0,):
        parts = [(PARTS.get(name_key(folder[depth])), len(folder) - depth) for folder in filled if len(folder) > depth]
        # Beside car/ and bus/, a train/ that holds the pictures itself is a class.
        is_nested = [levels > 1 for part, levels in parts if part == "train"]
        if is_nested and (all(is_nested) or sum(is_nested) > 1 or all(part for part, _ in parts)):
            return depth
    return None
