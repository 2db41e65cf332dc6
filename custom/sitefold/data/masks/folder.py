"""A folder of images and their masks, from its listing to samples."""

from pathlib import Path

import numpy as np
import torch

from sitefold.data.base import LoadedData
from sitefold.data.holdout import choose
from sitefold.data.identities import of_names
from sitefold.data.images.cache import decode_once
from sitefold.data.images.origins import dicom_patients, digests_of, hold_out_identities
from sitefold.data.images.recipe import Recipe
from sitefold.data.images.walking import walk
from sitefold.data.masks.pairs import find_pairs
from sitefold.data.masks.samples import MaskedImages
from sitefold.data.masks.store import read_records
from sitefold.data.masks.values import palette_of, rule_for
from sitefold.data.names import counted, some_of
from sitefold.data.preprocessing import preprocessing_of
from sitefold.errors import InputError
from sitefold.messages import Survey
from sitefold.settings.schema import Data, Model


def read_masked_folder(root: Path, data: Data, seed: int, model: Model) -> LoadedData:
    if data.target or data.time:
        raise InputError("data.target and data.time are for a table of labels, and this job has masks. Remove them.")
    pairs, recipe = find_pairs(root, walk(root), data), Recipe.of(data)
    # Every pair is read, even under data.limit: what the values mean must not hang on the sample.
    decoded = decode_once(root, pairs.images, None, data.max_pixels, "with masks", recipe.decoding)
    reasons = [f"{pairs.images[index]}: {reason}" for index, reason in decoded.unreadable.items()]
    kept = np.delete(np.arange(len(pairs.images)), list(decoded.unreadable))
    records, faults = read_records(root, [pairs.images[i] for i in kept], [pairs.masks[i] for i in kept], data)
    kept, reasons = np.delete(kept, list(faults)), [*reasons, *faults.values()]
    notes, is_test = pairs.notes + decoded.notes, pairs.is_test[kept]
    if is_test.all() or (reasons and not data.skip_unreadable):
        skipping = "" if is_test.all() else ", or set data.skip_unreadable = true to go on without them"
        raise InputError(
            f"Cannot use {counted(len(reasons), 'file')} in {root}:\n  " + some_of(reasons, 20, "\n  ") + "\n"
            f"Repair or remove them{skipping}. A mask has the size of its image."
        )
    if reasons:
        notes.append(f"Skipped {counted(len(reasons), 'unusable pair')}: {some_of(reasons, 5, '; ')}.")

    listed = len(data.classes) if data.classes else model.outputs and max(model.outputs, 2)
    masks, version = [pairs.masks[i] for i in kept], preprocessing_of(data).version
    rule = rule_for(masks, records, listed, version)
    palette = palette_of(records, rule, listed) if version > 2 else {}
    if version < 3:
        notes.append("This run began before masks were scored at their own size. Only `sitefold evaluate` does so.")
    if data.classes and len(data.classes) < rule.outputs:
        raise InputError(
            f"The masks in {root} have {rule.outputs} classes with the background, and data.classes names "
            f'{len(data.classes)}. Name each number from 0, as in ["background", "tumour"].'
        )
    images = [pairs.images[i] for i in kept]
    groups = dicom_patients(root, images, is_test, data) if pairs.groups is None else pairs.groups[kept]
    digests = digests_of(root, images, "with masks")
    own = hold_out_identities(images, digests) if version > 2 else of_names(images)
    sides = choose(np.zeros(len(kept), np.int64), is_test, data, seed, lambda: own if groups is None else groups)
    notes += [str(rule), *sides.notes]
    if not is_test.any() and data.validation is None:
        notes.append(f"There are no test images, so a seeded {data.holdout:.0%} is held out (data.holdout).")
    pool = MaskedImages(records, rule.classes, torch.arange(len(records)), recipe, [root / one for one in masks], data)
    survey = Survey(None, rule.outputs, "segment", white=rule.white, palette=palette)
    return LoadedData(
        pool, sides.train, sides.test, survey, notes, len(reasons), not is_test.any(), groups, digests=lambda _: digests
    )
