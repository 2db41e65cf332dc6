"""A site's image files with their labels, and how class folders give them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from sitefold.data.base import Labels
from sitefold.data.identities import Identities
from sitefold.data.images.walking import Tree
from sitefold.data.names import PARTS, class_list, counted, name_key, some_of, spellings
from sitefold.data.splits import Indices
from sitefold.errors import InputError
from sitefold.messages import Survey

_NOT_CLASSES = ("images", "image", "imgs", "img", "test", "unlabeled", "unlabelled")
ByClass = dict[tuple[str, str], list[str]]  # a part and a class as it is spelt, to its files


@dataclass(frozen=True)
class Listing:
    files: list[str]
    labels: Indices
    is_test: NDArray[np.bool_]
    classes: list[str]
    notes: list[str] = field(default_factory=list)
    groups: Identities | None = None
    doubtful: list[str] = field(default_factory=list)  # folders taken as classes, with names such as images/
    read_targets: Callable[[str | None], Labels] | None = None  # a table's, where it says more than `labels` can

    def noting(self, *notes: str) -> "Listing":
        return replace(self, notes=[*self.notes, *notes])

    def labels_for(self, task: str | None) -> Labels:
        if self.read_targets:
            return self.read_targets(task)
        labels = torch.from_numpy(self.labels)
        if task == "multilabel":
            return Labels(torch.eye(len(self.classes))[labels], Survey.of(self.classes, task), unnamed=0)
        if task not in (None, "classify"):
            raise InputError(f"Class folders cannot serve the task {task}. Give a label table, and set data.target.")
        return Labels(labels, Survey.of(self.classes))

    @classmethod
    def of(cls, by_class: ByClass, notes: list[str], known: Sequence[str]) -> "Listing":
        """`known` are the classes that the settings name."""
        if unlabelled := _unlabelled(by_class, known):
            count = counted(sum(len(by_class[entry]) for entry in unlabelled), "image")
            names = some_of([f"{name!r} in the {part} part" for part, name in unlabelled], 3)
            cure = "If it is a class, name it as the training data does, or list it in data.classes."
            notes = [*notes, f"Taken as unlabelled, and not used: {count} ({names}). {cure}"]
            by_class = {entry: by_class[entry] for entry in sorted(by_class.keys() - unlabelled)}
        if any(part == "test" for part, _ in by_class):
            if unused := sum(len(files) for (part, _), files in by_class.items() if part == "val"):
                notes = [*notes, f"Scores come from the test images; not used: {counted(unused, 'validation image')}."]
            by_class = {(part, name): files for (part, name), files in by_class.items() if part != "val"}
        ways = spellings(name for _, name in by_class)
        merged = [" = ".join(map(repr, names)) for names in ways.values() if len(names) > 1]
        if merged:
            notes = [*notes, f"Names taken as one class: {some_of(merged)}."]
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
        train_depths = [levels for part, levels in parts if part == "train"]
        # Beside car/ and bus/, a train/ that holds the pictures itself is a class.
        if train_depths and (min(train_depths) > 1 or all(part for part, _ in parts) or _has_classes(parts)):
            return depth
    return None


def _has_classes(parts: list[tuple[str | None, int]]) -> bool:
    return sum(part == "train" and levels > 1 for part, levels in parts) > 1
