"""Finding the image files under a folder, and the classes and parts (train, val, test) that their folders give."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.base import Labels
from sitefold.data.names import PARTS, class_list, counted, folded, name_key, some_of, spellings
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import DataSummary

# Formats that cannot be read are here too, so that such files are named instead of passed over.
PICTURE_ENDINGS = (
    *(".jpg", ".jpeg", ".png", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
)
DICOM_ENDINGS = (".dcm", ".dicom", ".ima")
IMAGE_ENDINGS = (*PICTURE_ENDINGS, *DICOM_ENDINGS)
VOLUME_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".mgh", ".mnc", ".hdr")
MASK_SUFFIX = re.compile(r"[_. -](mask|seg|segmentation|label|gt)$")
_DEEPEST = 100  # os.walk would run out of stack
_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_NOT_CLASSES = (*_IMAGE_FOLDERS, "test", "unlabeled", "unlabelled")
ROLES = dict.fromkeys(_IMAGE_FOLDERS, "image") | {"masks": "mask", "mask": "mask"}  # of folders
_LITTER = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found", "paxheader"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "pax_global_header"),
}
_VOLUME_CURE = 'For NIfTI, NRRD, MHA or DICOM series, set data.name = "volumes"; or save the slices as single images'
ByClass = dict[tuple[str, str], list[str]]  # a part and a class as it is spelt, to its files


class Unreadable(Exception):
    """A file that cannot be decoded. The message is the reason, without the file's name."""


class NeedsSetup(Unreadable):
    """A sound file that needs a setting or a package, so `data.skip_unreadable` does not pass over it."""


class Volume(Unreadable):
    """A file of several slices."""

    def __str__(self) -> str:
        return f"it is a volume ({self.args[0]}), not one image. {_VOLUME_CURE}"


def reads_medical(data: Data) -> bool:
    """Whether this run reads DICOM, and images of more than 8 bits by `data.intensity`."""
    return rules_of(data).medical_images or data.intensity is not None


def noted(what: str, files: Sequence[str], noun: str = "image") -> list[str]:
    """A note that counts these files and names a few; none if there are none."""
    return [f"{what}: {counted(len(files), noun)} ({some_of(files, 3)})."] if files else []


def stem_of(name: str) -> str:
    """A file's name without an image's ending. A scanner's name for a file may have dots in it, and no ending."""
    if name.lower().endswith(".nii.gz"):
        return name[: -len(".nii.gz")]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS + VOLUME_ENDINGS) else name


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


def walk(root: Path, data: Data | None = None) -> Tree:
    """List a folder of images, and tell of the volumes in it."""
    tree = list_files(root, data)
    volumes = [file for file in tree.others if file.lower().endswith(VOLUME_ENDINGS)]
    tree.notes = [f"{note} {_VOLUME_CURE}." for note in noted("Not used", volumes, "volume")]
    if volumes and not tree.files:
        raise InputError(f"{root} holds no images. {tree.notes[0]}")
    return tree


def list_files(root: Path, data: Data | None = None) -> Tree:
    """List all files but the hidden ones and litter. DICOM files are images where the run reads them."""
    tree, real_paths, medical = Tree(), dict[tuple[str, ...], Path](), data is None or reads_medical(data)
    for top, folders, names in os.walk(root, onerror=_refuse_folder, followlinks=True):
        parts = Path(top).relative_to(root).parts
        real_paths[parts] = Path(top).resolve()
        if any(real_paths[parts[:depth]] == real_paths[parts] for depth in range(len(parts))):  # a link back up
            folders.clear()
            continue
        if len(parts) > _DEEPEST:
            raise InputError(f"The folders in {root / parts[0]} are nested past the limit of {_DEEPEST}. Flatten them.")
        folders[:], prefix = without_litter(folders), "".join(f"{part}/" for part in parts)
        images, others = list[str](), list[str]()
        for name in without_litter(names):
            (images if name.lower().endswith(PICTURE_ENDINGS) else others).append(prefix + name)
        # DICOM beside a copy in another format is left out: one could be trained on, and the other scored.
        copied = set(map(stem_of, images)) if others else set()
        dicom = {file for file in others if medical and stem_of(file) not in copied and is_dicom(root / file)}
        tree.images[parts] = sorted([*images, *dicom])
        tree.others += [file for file in others if file not in dicom]
    return tree


def has_masks(root: Path) -> bool:
    """Whether images/ and masks/ lie at the top, or in train/."""
    try:
        tops = [root, *(one for one in root.iterdir() if PARTS.get(folded(one.name)) == "train" and one.is_dir())]
        return any({ROLES.get(folded(one.name)) for one in top.iterdir()} >= {"image", "mask"} for top in tops)
    except OSError:  # walking the folder says what is wrong with it
        return False


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it away.") from None


def without_litter(names: list[str]) -> list[str]:
    """The names, sorted, but for hidden files and what operating systems leave behind."""
    return sorted(name for name in names if not name.startswith((".", "~$")) and name.lower() not in _LITTER)


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM: by its ending, or by its mark under a scanner's name, such as IM0001 or 1.2.840.7."""
    name = path.name.lower()
    if name == "dicomdir" or ("." in name and not name.rpartition(".")[2].isdigit()) or not os.path.isfile(path):  # noqa: PTH113
        return name.endswith(DICOM_ENDINGS)
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


@dataclass
class Listing:
    """Image files with their labels, the training part first."""

    files: list[str]
    labels: NDArray[np.int64]
    is_test: NDArray[np.bool_]
    classes: list[str]
    notes: list[str]
    groups: NDArray[np.int64] | None = None  # each file's patient, as a table gives it
    doubtful: list[str] = field(default_factory=list)  # folders taken as classes, with names such as images/
    read_targets: Callable[[str | None], Labels] | None = None  # a table's, where it says more than `labels` can

    @classmethod
    def of(cls, by_class: ByClass, notes: list[str], known: Sequence[str] = ()) -> "Listing":
        """Order the files, and leave out those that are neither trained nor scored on. `known` is `data.classes`."""
        unlabelled = _unlabelled(by_class, known)
        what = "Not in data.classes or the training data, so taken as unlabelled, and not used"
        notes = notes + noted(what, [file for entry in unlabelled for file in by_class[entry]])
        order = [entry for entry in by_class if entry not in unlabelled]
        order.sort(key=lambda entry: (entry[0] != "train", name_key(entry[1]), entry[1]))
        if any(part == "test" for part, _ in order):
            unused = [file for part, name in order if part == "val" for file in by_class[part, name]]
            notes += noted("Scores come from the test images; not used", unused, "validation image")
            order = [entry for entry in order if entry[0] != "val"]
        ways = spellings(name for _, name in order)
        if merged := [" = ".join(map(repr, names)) for names in ways.values() if len(names) > 1]:
            notes.append(f"Names taken as one class: {some_of(merged)}.")
        label_of, sizes = {key: label for label, key in enumerate(ways)}, [len(by_class[entry]) for entry in order]
        files = [file for entry in order for file in by_class[entry]]
        labels = np.repeat(np.array([label_of[name_key(name)] for _, name in order], np.int64), sizes)
        is_test = np.repeat(np.array([part != "train" for part, _ in order], np.bool_), sizes)
        return cls(files, labels, is_test, class_list(name for _, name in order), notes)

    def labels_for(self, form: str | None) -> Labels:
        """The labels in the form that a task needs."""
        if self.read_targets:
            return self.read_targets(form)
        labels = torch.from_numpy(self.labels)
        if form == Target.FLAGS:
            return Labels(torch.eye(len(self.classes))[labels], DataSummary.of(self.classes, form), unnamed=0)
        if form not in (None, Target.CLASS):
            raise InputError(f"Class folders cannot serve the task {form}. Give a label table, and set data.target.")
        return Labels(labels, DataSummary.of(self.classes))


def _unlabelled(by_class: ByClass, known: Sequence[str]) -> list[tuple[str, str]]:
    """Folders such as test/images/: in a part that shares no class with training, or named as no class would be."""
    trained = {name_key(name) for part, name in by_class if part == "train"}
    classes = trained | set(map(name_key, known))
    labelled_parts = {part for part, name in by_class if name_key(name) in classes}
    strangers = [(part, name) for part, name in by_class if trained and name_key(name) not in classes]
    return sorted(entry for entry in strangers if entry[0] not in labelled_parts or name_key(entry[1]) in _NOT_CLASSES)


def list_class_folders(tree: Tree, known: Sequence[str]) -> Listing:
    """List class folders, alone or under train/ and its siblings. Folders within a class belong to it."""
    depth, by_class, homeless = _depth_of_parts(tree), ByClass(), list[str]()
    for folder, images in tree.images.items():
        part, below = "train", folder
        if depth is not None:
            part, below = PARTS.get(name_key(folder[depth]), "") if len(folder) > depth else "", folder[depth + 1 :]
        if part and below and images:
            by_class.setdefault((part, below[0]), []).extend(images)
        else:
            homeless += images
    listing = Listing.of(by_class, noted("Not used, as they lie in no class folder", homeless), known)
    if not known:
        listing.doubtful = [name for part, name in by_class if part == "train" and name_key(name) in _NOT_CLASSES]
    return listing


def _depth_of_parts(tree: Tree) -> int | None:
    """Where train/ lies: at the top, or in the one folder that unpacking an archive made. None: there is none."""
    filled = [folder for folder, images in tree.images.items() if folder and images]
    for depth in (0, 1) if len({folder[0] for folder in filled}) == 1 else (0,):
        parts = [(PARTS.get(name_key(folder[depth])), len(folder) - depth) for folder in filled if len(folder) > depth]
        # Beside car/ and bus/, a train/ that holds the images itself is a class.
        is_nested = [levels > 1 for part, levels in parts if part == "train"]
        if is_nested and (all(is_nested) or sum(is_nested) > 1 or all(part for part, _ in parts)):
            return depth
    return None
