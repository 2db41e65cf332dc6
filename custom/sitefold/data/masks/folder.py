"""A folder of images and their masks, from its listing to samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sitefold.config.schema import Data, Model
from sitefold.data import rules_of
from sitefold.data.base import LoadedData, Request
from sitefold.data.images.cache import identify_images, read_images, without_copies
from sitefold.data.images.decoding import Unreadable
from sitefold.data.images.dicom import dicom_patients, find_patients_of
from sitefold.data.images.listing import walk
from sitefold.data.images.masks import count_values, palette_of, read_mask, rule_for
from sitefold.data.images.pictures import open_picture
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.loading import send
from sitefold.data.masks.pairs import find_pairs
from sitefold.data.splits import choose, sample_bits
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import DataSummary
from sitefold.tensors import Batch


def read_masked_folder(root: Path, data: Data, seed: int, model: Model) -> LoadedData:
    if data.target or data.time:
        raise InputError("data.target and data.time are for a table of labels, and this job has masks. Remove them.")
    pairs, recipe = find_pairs(root, walk(root), data), ImagePreprocessing.of(data)
    side, examines = recipe.size, rules_of(data).examines_data
    by_value = [("counts", np.int64, 256), ("inner", np.int64, 256), ("colours", np.int32, 256)]
    pictures = [("image", np.uint8, (side, side, 3)), ("mask", np.uint8, (side, side))]
    fields = [("lossy", np.bool_), *by_value, *pictures]
    mask_of = {f"{root}/{image}": mask for image, mask in zip(pairs.images, pairs.masks, strict=True)}
    read = partial(_read_pair, root, mask_of, side, data)
    # Every pair is read, even under data.limit: what the values mean must not hang on the sample.
    records, kept, notes = read_images(root, pairs.images, data, examines, fields, read, pairs.masks)
    if (is_test := pairs.is_test[kept]).all():
        raise InputError(f"None of the training images in {root} can be read. {notes[-1]}")

    images, masks = ([files[row] for row in kept] for files in (pairs.images, pairs.masks))
    listed = len(data.classes) if data.classes else model.outputs and max(model.outputs, 2)
    rule = rule_for(masks, records, listed, examines)
    palette = palette_of(records, rule, listed) if examines else {}
    if not rules_of(data).whole_inputs:
        notes.append("This run began before masks were scored at their own size. Only `sitefold evaluate` does so.")
    if data.classes and len(data.classes) < rule.outputs:
        raise InputError(
            f"The masks in {root} have {rule.outputs} classes with the background, and data.classes names "
            f'{len(data.classes)}. Name each number from 0, as in ["background", "tumour"].'
        )
    groups = dicom_patients(root, images, is_test, data) if pairs.groups is None else pairs.groups[kept]
    identify = partial(identify_images, root, images, groups, data)
    sides = choose(np.zeros(len(kept), np.int64), is_test, data, seed, identify, tell=True)
    test, copies = without_copies(sides.test, sides.train, digests := records["digest"].copy(), data)
    notes, skipped = [*pairs.notes, *notes, str(rule), *sides.notes, *copies], len(pairs.images) - len(kept)
    pool = MaskedImages(records, rule.classes, torch.arange(len(kept)), recipe, [root / mask for mask in masks], data)
    summary = DataSummary(None, rule.outputs, Target.MASK, white=rule.white, palette=palette)
    loaded = LoadedData(pool, sides.train, test, summary, notes, skipped, not is_test.any(), groups)
    return replace(loaded, digests=lambda _: digests, find_patients=partial(find_patients_of, root, images, data))


def stretched(picture: Image.Image, side: int) -> NDArray[np.uint8]:
    """A mask's image at the model's size, for training and for `predict`."""
    return np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))


def _read_pair(root: Path, mask_of: dict[str, str], side: int, data: Data, image: str) -> tuple[object, ...]:
    (picture, reading), mask = open_picture(image, data), mask_of[image]
    try:
        values, colours, lossy = read_mask(root / mask, data)
    except Unreadable as reason:
        raise Unreadable(f"its mask {mask}: {reason}") from None
    height, width = values.shape
    if picture.size != (width, height):
        raise Unreadable(f"it is {picture.width} × {picture.height}, and its mask {mask} is {width} × {height}")
    counts, inner = count_values(values, rules_of(data).examines_data)
    small = np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.NEAREST))
    return reading, lossy, counts, inner, colours, stretched(picture, side), small


@dataclass(frozen=True, eq=False)
class MaskedImages:
    """Images with their masks, as a `Pool`."""

    records: NDArray
    classes: NDArray[np.int64]  # for each of a mask's values
    rows: Tensor  # those that belong to this subset
    recipe: ImagePreprocessing
    files: list[Path]  # each record's mask
    data: Data

    def __len__(self) -> int:
        return len(self.rows)

    def class_labels(self) -> None:
        return None

    def subset(self, indices: Tensor) -> Self:
        return replace(self, rows=self.rows[indices])

    def relabelled(self, *_: Any, **__: Any) -> Self:
        raise TypeError("A mask's classes are numbers, which no site maps to others.")

    with_columns = relabelled

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        classes = self.classes.astype(np.int16)  # a quarter of int64's bytes on the way to a GPU
        for request in requests:
            rows = self.rows[request.indices].numpy()
            pixels, masks = self.records["image"][rows], classes[self.records["mask"][rows]]
            if request.seed is not None:
                for place, bits in enumerate(sample_bits(request.seed, rows).tolist()):
                    pixels[place], masks[place] = self._shifted_and_flipped(pixels[place], masks[place], bits)
            inputs = self.recipe.inputs(send(torch.from_numpy(pixels), device), rows, None)
            batch = Batch.of((inputs,), send(torch.from_numpy(masks), device).long())
            yield replace(batch, full_mask=partial(self._full_mask, rows))

    def _full_mask(self, rows: NDArray, place: int) -> Tensor:
        try:
            return torch.from_numpy(self.classes.astype(np.uint8)[read_mask(self.files[rows[place]], self.data)[0]])
        except Unreadable as reason:
            raise InputError(f"Cannot read {self.files[rows[place]]} any more: {reason}. Put it back.") from None

    def _shifted_and_flipped(self, pixels: NDArray, mask: NDArray, bits: int) -> tuple[NDArray, NDArray]:
        """Augment both alike, as `data.crop` and `data.flip` ask. What comes into view is mirrored, or void."""
        reflect, flip = self.recipe.reflect, bits & 1 and self.recipe.flip
        reach, side = self.recipe.shift * (self.recipe.augment and self.recipe.crop), self.recipe.size
        top, left = (part % (2 * reach + 1) for part in (bits >> 1, bits >> 32))

        def moved(array: NDArray, fill: int) -> NDArray:
            widths = [(reach, reach)] * 2 + [(0, 0)] * (array.ndim - 2)
            padded = np.pad(array, widths, "reflect") if reflect else np.pad(array, widths, constant_values=fill)
            return padded[top : top + side, left : left + side][:, :: -1 if flip else 1]

        return moved(pixels, 0), moved(mask, -1)
