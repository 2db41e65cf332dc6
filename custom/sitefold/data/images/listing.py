"""A site's image files with their labels, and how class folders give them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sitefold.data.images.walking import Tree
from sitefold.data.names import PARTS as PARTS
from sitefold.data.names import class_list, counted, name_key, some_of, spellings
from sitefold.data.splits import Indices

_NOT_CLASSES = ("images", "image", "imgs", "img", "test", "unlabeled", "unlabelled")
Groups = dict[tuple[str, str], list[str]]  # a part and a class as it is spelt, to its files


@dataclass(frozen=True)
class Listing:
    files: list[str]
    labels: Indices
    is_test: NDArray[np.bool_]
    classes: list[str]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, groups: Groups, notes: list[str], known: Sequence[str]) -> "Listing":
        """`known` are the classes that the settings name."""
        if unlabelled := _unlabelled(groups, known):
            count = counted(sum(len(groups[group]) for group in unlabelled), "image")
            names = some_of([f"{name!r} in the {part} part" for part, name in unlabelled], 3)
            cure = "If it is a class, name it as the training data does, or list it in data.classes."
            notes = [*notes, f"Taken as unlabelled, and not used: {count} ({names}). {cure}"]
            groups = {group: groups[group] for group in sorted(groups.keys() - unlabelled)}
        if any(part == "test" for part, _ in groups):
            if unused := sum(len(files) for (part, _), files in groups.items() if part == "val"):
                notes = [*notes, f"Scores come from the test images; not used: {counted(unused, 'validation image')}."]
            groups = {(part, name): files for (part, name), files in groups.items() if part != "val"}
        ways = spellings(name for _, name in groups)
        merged = [" = ".join(map(repr, names)) for names in ways.values() if len(names) > 1]
        if merged:
            notes = [*notes, f"Names taken as one class: {some_of(merged)}."]
        label_of = {key: label for label, key in enumerate(ways)}
        order = sorted(groups, key=lambda group: (group[0] != "train", name_key(group[1]), group[1]))
        sizes = [len(groups[group]) for group in order]
        return cls(
            files=[file for group in order for file in groups[group]],
            labels=np.repeat(np.array([label_of[name_key(name)] for _, name in order], np.int64), sizes),
            is_test=np.repeat(np.array([part != "train" for part, _ in order], np.bool_), sizes),
            classes=class_list(name for _, name in groups),
            notes=notes,
        )


def _unlabelled(groups: Groups, known: Sequence[str]) -> list[tuple[str, str]]:
    """Groups such as test/images/: in a part that shares no class with training, or named as no class would be."""
    trained = {name_key(name) for part, name in groups if part == "train"}
    classes = trained | set(map(name_key, known))
    labelled_parts = {part for part, name in groups if name_key(name) in classes}
    strangers = [(part, name) for part, name in groups if trained and name_key(name) not in classes]
    return sorted(group for group in strangers if group[0] not in labelled_parts or name_key(group[1]) in _NOT_CLASSES)


def list_class_folders(tree: Tree, known: Sequence[str]) -> Listing:
    """Class folders alone, or under train/ and its siblings. Folders within a class belong to it."""
    depth = _depth_of_parts(tree)
    groups: Groups = {}
    homeless: list[str] = []
    for folder, images in tree.images.items():
        part, below = "train", folder
        if depth is not None:
            part, below = PARTS.get(name_key(folder[depth]), "") if len(folder) > depth else "", folder[depth + 1 :]
        if part and below:
            groups.setdefault((part, below[0]), []).extend(images)
        else:
            homeless += images
    notes = []
    if homeless:
        notes.append(
            f"Not used, as they lie in no class folder: {counted(len(homeless), 'image')} ({some_of(homeless, 3)})."
        )
    filled = {group: files for group, files in groups.items() if files}
    if empty := sorted({name for _, name in groups} - {name for _, name in filled}):
        notes.append(f"Folders with no images are not classes: {some_of(empty)}.")
    if odd := sorted(name for part, name in filled if part == "train" and name_key(name) in _NOT_CLASSES):
        notes.append(f"The folder {odd[0]!r} is taken as a class. If its images have no labels, move it away.")
    return Listing.of(filled, notes, known)


def _depth_of_parts(tree: Tree) -> int | None:
    """Where train/ lies: at the top, or in the one folder that unpacking an archive made. None: there is none."""
    filled = [folder for folder, images in tree.images.items() if folder and images]
    tops = {folder[0] for folder in filled}
    for depth in (0, 1) if len(tops) == 1 else (0,):
        parts = [(PARTS.get(name_key(folder[depth])), len(folder) - depth) for folder in filled if len(folder) > depth]
        train_depths = [levels for part, levels in parts if part == "train"]
        # Beside car/ and bus/, a train/ that holds the pictures itself is a class.
        if train_depths and (min(train_depths) > 1 or all(part for part, _ in parts) or _has_classes(parts)):
            return depth
    return None


def _has_classes(parts: list[tuple[str | None, int]]) -> bool:
    return sum(part == "train" and levels > 1 for part, levels in parts) > 1
