"""Finding the scans under a folder: their channels, their masks or classes, their part, and their patients."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sitefold.config.schema import Data
from sitefold.data.images.cache import dicom_groups
from sitefold.data.images.folder import BY_FOLDER, list_folder, patient_folders
from sitefold.data.images.listing import (
    MASK_SUFFIX,
    PICTURE_ENDINGS,
    ROLES,
    ByClass,
    Listing,
    Tree,
    list_files,
    noted,
    stem_of,
)
from sitefold.data.names import PARTS, counted, folded, some_of
from sitefold.data.splits import Identities, hash_names
from sitefold.data.tables import TABLE_ENDINGS
from sitefold.errors import InputError
from sitefold.plugins import Target

SCAN_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net's name for one channel of a case
_ROLES = ROLES | dict.fromkeys(("labels", "label", "segmentations"), "mask")
_DECATHLON = re.compile(r"(images|labels)(tr|ts|val)")
_DECATHLON_PARTS = {"tr": "train", "ts": "test", "val": "val"}
_PATIENT = re.compile(
    r"""( sub-[a-z]*\d[a-z\d]* | (?:patient|pat|subject|subj|sub)[-_ ]?\d+  # sub-01_ses-2, patient7_frame1
        | (?:p|pt|pid|id|case)[-_ ]?\d+(?=.(?:scan|study|frame|tp))         # p07_scan2, and not site1_scan2
        | .*\d(?=.(?:visit|ses|timepoint|baseline|follow))                  # liver12_visit2
        )[-_ .].+""",
    re.VERBOSE,
)
_Key = tuple[str, ...]  # a scan's folders but images/ or masks/, and its name without the ending


@dataclass
class Scans:
    """The scans under a folder. Each goes by the path of its file or its series' folder, relative to `root`."""

    root: Path
    tree: Tree
    first_slices: dict[str, str]  # of each DICOM series
    channels: dict[str, list[str]] = field(default_factory=dict)  # the files of a scan that has one for each channel
    masks: dict[str, str] = field(default_factory=dict)

    @classmethod
    def under(cls, root: Path) -> "Scans":
        found, tree, first_slices = list_files(root), Tree(), dict[str, str]()
        for folder, images in found.images.items():
            tree.others += [file for file in images if file.lower().endswith(PICTURE_ENDINGS)]
            if slices := [file for file in images if not file.lower().endswith(PICTURE_ENDINGS)]:
                first_slices[name := "/".join(folder) or "."] = slices[0]
                tree.images.setdefault(folder[:-1], []).append(name)
        for file in found.others:
            if file.lower().endswith(SCAN_ENDINGS):
                tree.images.setdefault(tuple(file.split("/")[:-1]), []).append(file)
            elif not file.lower().endswith((".raw", ".zraw", ".raw.gz", "dataset.json")):
                tree.others.append(file)
        tree.images = {folder: sorted(names) for folder, names in sorted(tree.images.items())}
        if not tree.files:
            raise InputError(f"{root} holds no volumes: {', '.join(SCAN_ENDINGS)} files, or folders of DICOM slices.")
        return cls(root, tree, first_slices)

    def without_masks(self) -> list[str]:
        """Drop what lies in folders of masks. Returns the other scans."""
        for files in self.tree.images.values():
            files[:] = [file for file in files if _place(file)[0] != "mask"]
        return self.tree.files

    def files_of(self, name: str) -> list[Path]:
        return [self.root / file for file in self.channels.get(name, [name])]

    def tagged_files(self, names: list[str]) -> list[str]:
        """For each scan, the file that could name its patient."""
        return [self.first_slices.get(file, file) for file in (self.channels.get(name, [name])[0] for name in names)]

    def join_channels(self, is_channel: Callable[[str], bool]) -> None:
        """Make one scan NAME of NAME_0000, NAME_0001 and so on."""
        for folder, files in self.tree.images.items():
            names = []
            for file in files:
                name, stem = file, stem_of(file)
                if (found := CHANNEL.fullmatch(stem)) and is_channel(file):
                    channels = self.channels.setdefault(name := found[1] + file.removeprefix(stem), [])
                    if int(found[2]) != len(channels):
                        raise InputError(f"{self.root / file} has no {found[1]}_{len(channels):04} beside it. Add it.")
                    channels.append(file)
                names.append(name)
            self.tree.images[folder] = list(dict.fromkeys(names))


def list_scans(root: Path, data: Data, form: str | None) -> tuple[Scans, Listing]:
    """List the scans with their masks, if the job or the folders' names say so; or else with their labels."""
    scans, by_table = Scans.under(root), data.model_copy(update={"group": False}) if data.group == BY_FOLDER else data
    has_masks = any(_place(file)[0] == "mask" for file in scans.tree.files)
    if form == Target.MASK or (has_masks and not (form or data.target or data.time)):
        listing = _list_pairs(scans, by_table)
    else:
        if _numbers_are_channels(scans.without_masks()):
            scans.join_channels(lambda _: True)
        listing = list_folder(root, by_table, form, scans.tree)
        _refuse_masks_as_samples(root, listing.files)
    if listing.groups is None:
        listing.groups = dicom_groups(root, scans.tagged_files(listing.files), listing.is_test, data)
    if listing.groups is None:
        listing.groups = patient_folders(root, listing, len(listing.classes), data)
    if listing.groups is None and data.group is None:
        listing.groups = _patients_by_name(root, listing)
    return scans, listing


def _refuse_masks_as_samples(root: Path, files: list[str]) -> None:
    """Refuse masks that lie beside their scans, as in KiTS or BraTS: each case's folder would be taken as a class."""
    masks = [file for file in files if MASK_SUFFIX.search("_" + folded(stem_of(file.rpartition("/")[2])))]
    if 0 < len(masks) < len(files):
        raise InputError(
            f"{root} has files named as masks ({some_of(masks, 3)}) among the scans to classify. To segment, put the "
            "scans in images/, and their masks under the same names in masks/. To classify, move the masks away."
        )


def _numbers_are_channels(files: list[str]) -> bool:
    """Whether all scans are named as nnU-Net's are. One name for all in a folder, as scan_0000, numbers the cases."""
    found = [match for file in files if (match := CHANNEL.fullmatch(stem_of(file)))]
    firsts = {match[1] for match in found if match[2] == "0000"}
    in_a_folder = Counter(name.rpartition("/")[0] for name in firsts)
    return len(found) == len(files) > 0 and firsts == {match[1] for match in found} and max(in_a_folder.values()) > 1


def _place(file: str) -> tuple[str | None, _Key]:
    """Whether a file is an "image" or a "mask" by its folders, and the key that both of a pair have."""
    *folders, name = map(folded, file.split("/"))
    for at in reversed(range(len(folders))):
        named = _DECATHLON.fullmatch(folders[at])
        if role := _ROLES.get(named[1] if named else folders[at]):
            part = [_DECATHLON_PARTS[named[2]]] if named else []
            return role, (*folders[:at], *part, *folders[at + 1 :], stem_of(name))
    return None, ()


def _pair(scans: Scans) -> dict[_Key, str]:
    """Find each image's mask. Returns the images."""
    masks, owners = _by_key(scans, "mask"), dict[str, str]()
    masks = {(*key[:-1], MASK_SUFFIX.sub("", key[-1])): file for key, file in masks.items()} | masks

    def is_channel(file: str) -> bool:
        role, key = _place(file)
        return role == "image" and key not in masks and (*key[:-1], key[-1][: -len("_0000")]) in masks

    scans.join_channels(is_channel)
    images = _by_key(scans, "image")
    for key, file in images.items():  # a series may lie deep in its case's folder
        if mask := next((masks[key[:end]] for end in range(len(key), 0, -1) if key[:end] in masks), None):
            if (owner := owners.setdefault(mask, file)) != file:
                raise InputError(
                    f"In {scans.root}, {owner} and {file} have the same mask, {mask}. If they are one scan's "
                    "channels, name them NAME_0000 and NAME_0001; if not, give each a mask."
                )
            scans.masks[file] = mask
    return images


def _by_key(scans: Scans, role: str) -> dict[_Key, str]:
    found = dict[_Key, str]()
    for file in scans.tree.files:
        if (place := _place(file))[0] == role and (first := found.setdefault(place[1], file)) != file:
            raise InputError(f"In {scans.root}, {first} and {file} stand for one scan. Remove or rename one.")
    return found


def _list_pairs(scans: Scans, data: Data) -> Listing:
    """List the images that have masks. A table beside them may give patients and the split."""
    root, tree, images = scans.root, scans.tree, _pair(scans)
    names, tables, notes = [data.labels] if data.labels else tree.tables(TABLE_ENDINGS), list[Any](), list[str]()
    if names:
        from sitefold.data.images.label_tables import groups_in, read_label_tables  # only a table needs polars

        tables, notes = read_label_tables(root, list(images.values()), names, data, Target.MASK, optional=True)
    elif data.group:
        raise InputError(f"data.group needs a table with a row for each scan. Put it in {root}, or set data.labels.")
    split, by_part = {file: part for one in tables for file, part in zip(one.files, one.parts, strict=True)}, ByClass()
    for key, file in images.items():
        parts = [*map(PARTS.get, key[:-1]), split.get(file)]  # a table may hold scans of imagesTr/ out
        by_part.setdefault((next((part for part in parts if part and part != "train"), "train"), ""), []).append(file)
    test = by_part.get(("test", ""), [])
    if all("imagests/" in folded(file) and file not in scans.masks for file in test):  # the Decathlon keeps those
        notes += noted("Not used, as they have no masks", by_part.pop(("test", ""), []), "test scan")
    paired = {*images.values(), *scans.masks.values(), *names}
    ignored = [file for file in tree.others + tree.files if file not in paired]
    listing = Listing.of(by_part, notes + noted("Neither scans nor their masks", ignored, "ignored file"))
    if listing.is_test.all():
        raise InputError(
            f"{root} holds no training scans for segmentation. Put them in train/images/, and a mask of the same "
            "name for each in train/masks/; or in imagesTr/ and labelsTr/."
        )
    if bare := [file for file in listing.files if file not in scans.masks]:
        raise InputError(
            f"In {root}, there is no mask for {counted(len(bare), 'scan')}: {some_of(bare, 10)}. Add a mask of the "
            "same name, all 0 if the scan shows nothing; or move the scan away."
        )
    listing.groups = groups_in(tables, listing.files, listing.is_test, data) if names else None
    return listing


def _patients_by_name(root: Path, listing: Listing) -> Identities | None:
    """The patients, where names such as sub-01_ses-2 or patient7_frame1 show that some have several scans."""
    patients = patients_in_names(listing.files)
    if patients is None:
        return None
    is_torn = listing.is_test & np.isin(patients, patients[~listing.is_test])
    if torn := [listing.files[row] for row in np.flatnonzero(is_torn)]:
        raise InputError(
            f"{root}: by their names, test scans such as {some_of(torn, 3)} are of patients who have training scans "
            "too. Put each patient on one side. If the names do not tell patients, set data.group = false."
        )
    listing.notes.append(f"By their names, the scans are of {counted(len(set(patients)), 'patient')} (data.group).")
    return patients


def patients_in_names(files: list[str]) -> Identities | None:
    """Each scan's patient as its name has it; None if no patient repeats under different names."""
    names = [folded(stem_of(file.rpartition("/")[2])) for file in files]
    patients = [found[1] if (found := _PATIENT.fullmatch(name)) else None for name in names]
    if len(set(filter(None, patients))) == len(set(filter(_PATIENT.fullmatch, names))):
        return None
    return hash_names(patient or file for patient, file in zip(patients, files, strict=True))


def declared_modalities(root: Path) -> list[str]:
    """Each channel's modality by the Decathlon's or nnU-Net's dataset.json, such as "CT" or "FLAIR"."""
    if not (file := next(iter([*root.glob("dataset.json"), *root.glob("*/dataset.json")]), None)):
        return []
    try:
        content = json.loads(file.read_bytes())
        names = content.get("channel_names") or content.get("modality") or {}
        ignored = content["labels"]["ignore"] if "ignore" in content.get("labels", ()) else 255
        modalities = [str(names[key]) for key in sorted(names, key=int)]
    except (OSError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise InputError(f"Cannot read {file} ({error}). Correct it, or remove it: the folders say enough.") from None
    if ignored != 255:
        raise InputError(f"{file} has a label to ignore, which would be learned as a class. Make it 255, as void.")
    return modalities
