"""Finding each image's mask. Folders called images/ and masks/ mirror each other, above or below train/ and test/."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sitefold.config.declarations import asked_target, asks_for_masks
from sitefold.config.schema import Data, Model
from sitefold.data import rules_of
from sitefold.data.images.listing import Tree, stem_of
from sitefold.data.names import PARTS, counted, folded, some_of
from sitefold.data.splits import Identities
from sitefold.data.tables import TABLE_ENDINGS
from sitefold.errors import InputError
from sitefold.plugins import Target

_ROLES = {**dict.fromkeys(("images", "image", "imgs", "img"), "image"), **dict.fromkeys(("masks", "mask"), "mask")}
_SUFFIX = re.compile(r"[_. -](mask|seg|segmentation|label|gt)$")
_Key = tuple[str, ...]  # a file's folders but the one that gives its role, and its name without the ending


@dataclass(frozen=True)
class Pairs:
    images: list[str]
    masks: list[str]
    is_test: NDArray[np.bool_]
    groups: Identities | None  # as a table gives them
    notes: list[str]


def means_masks(data: Data, model: Model) -> bool:
    """Whether to segment: if asked, or if images/ and masks/ lie at the top or in train/ and no setting objects."""
    if asks_for_masks(model) or asked_target(model) or data.labels is not None or data.target:
        return asks_for_masks(model)
    try:
        names = {folded(one.name): one for one in Path(data.path or "").iterdir()}
        trains = [folder for name, folder in names.items() if PARTS.get(name) == "train" and folder.is_dir()]
        levels = [list(names), *([folded(one.name) for one in folder.iterdir()] for folder in trains)]
    except OSError:  # walking the folder says what is wrong with it
        return False
    return any(set(map(_ROLES.get, level)) >= {"image", "mask"} for level in levels)


def find_pairs(root: Path, tree: Tree, data: Data) -> Pairs:
    """Each image with its mask, the training part first. A table beside them may give patients and the split."""
    beside = tree.tables(TABLE_ENDINGS) if not data.labels and rules_of(data).examines_data else []
    names = [data.labels] if data.labels else beside
    if data.group and not names:
        raise InputError(f"data.group needs a table with a row for each image. Put it in {root}, or set data.labels.")
    found, notes = _by_role(root, tree, names)
    images, masks, split = found["image"], found["mask"], {}
    if names:
        from sitefold.data.images.label_tables import groups_in, read_label_tables  # only a table needs polars

        tables, said = read_label_tables(
            root, Tree({(): list(images.values())}), names, data, Target.MASK, optional=True
        )
        split = {file: part for table in tables for file, part in zip(table.files, table.parts, strict=True)}
        notes += said
    for key in [key for key in masks if key not in images]:
        if (plain := (*key[:-1], _SUFFIX.sub("", key[-1]))) in images:
            _add(root, masks, plain, masks.pop(key))
    parts = {key: next(filter(None, map(PARTS.get, key[:-1])), split.get(images[key], "train")) for key in images}
    if "train" not in parts.values():
        raise InputError(
            f"{root} holds no training images for segmentation. Put them in train/images/, and a mask of the same "
            "name for each in train/masks/; likewise under test/."
        )
    used = [key for key, part in parts.items() if part != "val"] if "test" in parts.values() else list(parts)
    used.sort(key=lambda key: parts[key] != "train")  # a new test image then changes no training image's row
    if unused := len(parts) - len(used):
        notes.append(f"Scores come from the test images; not used: {counted(unused, 'validation image')}.")
    if bare := [images[key] for key in used if key not in masks]:
        raise InputError(
            f"In {root}, there is no mask for {counted(len(bare), 'image')}: {some_of(bare, 10)}. Put a mask of the "
            "same name in masks/, all 0 if the image shows nothing; or move the image away."
        )
    if spare := [file for key, file in masks.items() if key not in images]:
        notes.append(f"Not used, as no image has their name: {counted(len(spare), 'mask')} ({some_of(spare, 3)}).")
    files, is_test = [images[key] for key in used], np.array([parts[key] != "train" for key in used])
    groups = groups_in(tables, files, is_test, data) if names else None
    return Pairs(files, [masks[key] for key in used], is_test, groups, notes)


def _by_role(root: Path, tree: Tree, tables: list[str]) -> tuple[dict[str, dict[_Key, str]], list[str]]:
    found: dict[str, dict[_Key, str]] = {"image": {}, "mask": {}}
    others = [file for file in tree.others if file not in tables]
    for folder, files in tree.images.items():
        names = [folded(name) for name in folder]
        place = max((place for place, name in enumerate(names) if name in _ROLES), default=None)
        if place is None:
            others += files
            continue
        for file in files:
            key = (*names[:place], *names[place + 1 :], folded(stem_of(file.rpartition("/")[2])))
            _add(root, found[_ROLES[names[place]]], key, file)
    note = f"Neither images nor masks, and ignored: {counted(len(others), 'file')} ({some_of(others, 3)})."
    return found, tree.notes + [note] * bool(others)


def _add(root: Path, files: dict[_Key, str], key: _Key, file: str) -> None:
    if files.setdefault(key, file) != file:
        raise InputError(f"In {root}, {files[key]} and {file} stand for one image. Remove or rename one.")
