"""Segmentation data: pairing images with masks, decoding the masks, and deciding what their values mean."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from sitefold.config.schema import Data, Model
from sitefold.data import rules_of
from sitefold.data.base import LoadedData, Request
from sitefold.data.images.cache import dicom_groups, identify_images, read_images, without_copies
from sitefold.data.images.decoding import as_unreadable, check_size, open_image
from sitefold.data.images.listing import (
    MASK_SUFFIX,
    ROLES,
    ByClass,
    Listing,
    Tree,
    Unreadable,
    Volume,
    noted,
    stem_of,
    walk,
)
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.loading import send
from sitefold.data.names import PARTS, counted, folded, some_of
from sitefold.data.splits import choose, sample_bits
from sitefold.data.tables import TABLE_ENDINGS
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import DataSummary
from sitefold.tensors import Batch

_PACKING = np.array([1 << 16, 1 << 8, 1], np.int32)  # a colour as 0xRRGGBB
_WHITE, _NO_COLOUR, _COLOURLESS = 255, -1, np.full(256, -1, np.int32)
_GREYS = slice(16, 240)  # JPEG may shift whole areas of black and white a little
_MOST_UNLISTED = 32  # classes: larger numbers are likelier to be shades of grey, or one for each object
_MORE_THAN_A_SPECK = 16  # pixels
_Key = tuple[str, ...]  # a file's folders but images/ or masks/, and its name without the ending


def read_masked_folder(root: Path, data: Data, seed: int, model: Model, find_patients: Callable) -> LoadedData:
    """Read images with their masks: all, even under `data.limit`, so that the values' meaning hangs on no sample."""
    if data.target or data.time:
        raise InputError("data.target and data.time are for a table of labels, and this job has masks. Remove them.")
    (listing, mask_of), preprocessing = _list_pairs(root, data), ImagePreprocessing.of(data)
    side, examines = preprocessing.size, rules_of(data).examines_data

    def read(path: str) -> tuple[Any, ...]:
        (image, pixel_range), mask = open_image(path, data), mask_of[path.removeprefix(f"{root}/")]
        try:
            values, colours, lossy = _read_mask(root / mask, data)
        except Unreadable as reason:
            raise Unreadable(f"its mask {mask}: {reason}") from None
        if image.size != (size := values.shape[::-1]):
            raise Unreadable(f"it is {image.width} × {image.height}, and its mask {mask} is {size[0]} × {size[1]}")
        small = np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.NEAREST))
        return pixel_range, lossy, *_count_values(values, examines), colours, stretched(image, side), small

    by_value = [("counts", np.int64, 256), ("inner", np.int64, 256), ("colours", np.int32, 256)]
    fields = [("lossy", np.bool_), *by_value, ("image", np.uint8, (side, side, 3)), ("mask", np.uint8, (side, side))]
    records, kept, notes = read_images(root, listing.files, data, "", fields, read, [mask_of[f] for f in listing.files])
    images, is_test, digests = [listing.files[row] for row in kept], listing.is_test[kept], records["digest"].copy()
    if is_test.all():
        raise InputError(f"None of the training images in {root} can be read. {notes[-1]}")
    masks = [mask_of[image] for image in images]
    listed = len(data.classes) if data.classes else model.outputs and max(model.outputs, 2)
    outputs, white = _interpret(masks, records, listed, examines)
    if data.classes and len(data.classes) < outputs:
        raise InputError(
            f"The masks in {root} have {outputs} classes with the background, and data.classes names "
            f'{len(data.classes)}. Name each number from 0, as in ["background", "tumour"].'
        )
    if not rules_of(data).whole_inputs:
        notes.append("This run began before masks were scored at their own size. Only `sitefold evaluate` does so.")
    if white == "foreground":
        classes = np.repeat([0, 1], 128)
        notes.append("In the masks, what is above 127 is taken as the foreground, class 1.")
    else:
        classes = np.array([*range(_WHITE), -1])
        void = ", and 255 as void: neither trained on nor scored" if white else ""
        notes.append(f"The masks' values are taken as the classes 0 (the background) to {outputs - 1}{void}.")
    groups = dicom_groups(root, images, is_test, data) if listing.groups is None else listing.groups[kept]
    identify = partial(identify_images, root, images, groups, data)
    sides = choose(np.zeros(len(kept), np.int64), is_test, data, seed, identify, tell=True)
    test, copies = without_copies(sides.test, sides.train, digests, data)
    notes, skipped = listing.notes + notes + sides.notes + copies, len(listing.files) - len(kept)
    pool = _MaskedImages(records, classes, torch.arange(len(kept)), [root / mask for mask in masks], data)
    palette = _palette(records, outputs, white, listed) if examines else {}
    summary = DataSummary(None, outputs, Target.MASK, white=white, palette=palette)
    loaded = LoadedData(pool, sides.train, test, summary, notes, skipped, held_out=not is_test.any(), groups=groups)
    return replace(loaded, digests=lambda _: digests, find_patients=partial(find_patients, images))


def stretched(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """A mask's image at the model's size, for training and for `predict`."""
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))


def _list_pairs(root: Path, data: Data) -> tuple[Listing, dict[str, str]]:
    """The images, and each one's mask. A table beside them may give patients and the split."""
    tree, names = walk(root), [data.labels] if data.labels else []
    if not names and rules_of(data).examines_data:
        names = tree.tables(TABLE_ENDINGS)
    if data.group and not names:
        raise InputError(f"data.group needs a table with a row for each image. Put it in {root}, or set data.labels.")
    images = _by_key(root, tree, "image", {})
    masks, tables, notes = _by_key(root, tree, "mask", images), list[Any](), list[str]()
    if names:
        from sitefold.data.images.label_tables import groups_in, read_label_tables  # only a table needs polars

        tables, notes = read_label_tables(root, list(images.values()), names, data, Target.MASK, optional=True)
    split, by_part = {file: part for one in tables for file, part in zip(one.files, one.parts, strict=True)}, ByClass()
    for key, file in images.items():
        part = next(filter(None, map(PARTS.get, key[:-1])), split.get(file, "train"))
        by_part.setdefault((part, ""), []).append(file)
    mask_of = {file: masks[key] for key, file in images.items() if key in masks}
    paired = {*images.values(), *mask_of.values(), *names}
    ignored = [file for file in tree.others + tree.files if file not in paired]
    listing = Listing.of(by_part, tree.notes + notes + noted("Neither images nor their masks", ignored, "ignored file"))
    if listing.is_test.all():
        raise InputError(
            f"{root} holds no training images for segmentation. Put them in train/images/, and a mask of the same "
            "name for each in train/masks/; likewise under test/."
        )
    if bare := [file for file in listing.files if file not in mask_of]:
        raise InputError(
            f"In {root}, there is no mask for {counted(len(bare), 'image')}: {some_of(bare, 10)}. Put a mask of the "
            "same name in masks/, all 0 if the image shows nothing; or move the image away."
        )
    listing.groups = groups_in(tables, listing.files, listing.is_test, data) if names else None
    return listing, mask_of


def _by_key(root: Path, tree: Tree, role: str, images: dict[_Key, str]) -> dict[_Key, str]:
    """The files under images/, or under masks/. A mask's suffix is dropped where that gives one of `images`."""
    found = dict[_Key, str]()
    for folder, files in tree.images.items():
        names = [folded(name) for name in folder]
        place = max((place for place, name in enumerate(names) if name in ROLES), default=None)
        if place is None or ROLES[names.pop(place)] != role:
            continue
        for file in files:
            stem = folded(stem_of(file.rpartition("/")[2]))
            key, plain = (*names, stem), (*names, MASK_SUFFIX.sub("", stem))
            if (first := found.setdefault(plain if key not in images and plain in images else key, file)) != file:
                raise InputError(f"In {root}, {first} and {file} stand for one image. Remove or rename one.")
    return found


def _read_mask(path: Path, data: Data) -> tuple[NDArray, NDArray, bool]:
    """A mask's values from 0 to 255, the colour of each value, and whether the file's compression is lossy."""
    with as_unreadable(data), Image.open(path, formats=("PNG", "TIFF", "GIF", "BMP", "JPEG", "PPM", "WEBP")) as image:
        check_size(image.width, image.height, data)
        if (pages := getattr(image, "n_frames", 1)) > 1:
            raise Volume(f"{pages} pages")
        image.load()  # which turns a TIFF upright
        ImageOps.exif_transpose(image, in_place=True)
        read = _of_palette(image, rules_of(data).examines_data) if image.mode == "P" else _of_pixels(image)
        is_lossy_webp = image.format == "WEBP" and b"VP8L" not in path.read_bytes()  # Pillow does not tell
        return *read, is_lossy_webp or "jpeg" in str(image.info.get("compression", image.format)).lower()


def _of_palette(image: Image.Image, examines: bool) -> tuple[NDArray, NDArray]:
    """The indices, unless the palette only packs an image in greys, as GIF and PNG optimisers do."""
    indices, given = np.asarray(image), np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.pad(given.astype(np.uint8), ((0, 256 - len(given)), (0, 0)))
    if (palette != palette[:, :1]).any():
        return indices, palette @ _PACKING
    greys, used = palette[:, 0], np.unique(indices)
    has_edges = len(used) > 2 and not _greys_fill_areas(*_count_values(greys[indices], examines))
    are_values = np.isin(greys, range(1, _MOST_UNLISTED)).any() or np.isin(greys, (0, _WHITE)).all()
    if len(np.unique(greys[used])) == len(used) and (greys[0] > 0 or has_edges or (are_values and examines)):
        return greys[indices], _COLOURLESS
    return indices, palette @ _PACKING if examines else _COLOURLESS


def _of_pixels(image: Image.Image) -> tuple[NDArray, NDArray]:
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), _COLOURLESS
    if len(image.getbands()) == 1:  # 16 or 32 bits, where what is negative or 65,535 stands for 255
        numbers = np.asarray(image)
        values = np.where((numbers < 0) | (numbers == 65535), np.int32(_WHITE), numbers)
        if not ((values <= _WHITE) & (values == values.round())).all():
            raise Unreadable(f"its values run from {numbers.min():g} to {numbers.max():g}. Save it in 8 bits")
        return values.astype(np.uint8), _COLOURLESS
    pixels = np.asarray(image.convert("RGBA"))
    shown, alpha = pixels[..., :3] * (pixels[..., 3:] > 0), pixels[..., 3]
    paints = np.unique((shown @ _PACKING)[shown.any(2)])
    if (shown != shown[..., :1]).any():
        if len(paints) > 1:
            raise Unreadable(f"it is painted in {len(paints):,} colours. Save class numbers, as a palette or grey PNG")
        return alpha * shown.any(2), np.append(_COLOURLESS[:_WHITE], paints)
    if not len(paints) and alpha.min() < alpha.max():  # painted in black on a clear ground
        return alpha, _COLOURLESS
    return (shown[..., 0].astype(np.int32) * alpha // _WHITE).astype(np.uint8), _COLOURLESS


def _count_values(values: NDArray, examines: bool) -> tuple[NDArray, NDArray]:
    """The pixels of each value, and those of them whose four neighbours have it too: an edge's greys have few."""
    framed = np.pad(values, 1, "edge")
    neighbours = framed[:-2, 1:-1], framed[2:, 1:-1], framed[1:-1, :-2], framed[1:-1, 2:]
    noise = values // 16 if examines else 0  # as JPEG leaves it in an area of one grey
    is_inner = np.logical_and.reduce([np.maximum(values, one) - np.minimum(values, one) <= noise for one in neighbours])
    return np.bincount(values.ravel(), minlength=256), np.bincount(values[is_inner], minlength=256)


def _greys_fill_areas(counts: NDArray, inner: NDArray) -> bool:
    """Classes do. Resizing and JPEG leave greys only along edges."""
    return bool(2 * inner[..., _GREYS].sum() > counts[..., _GREYS].sum())


def _interpret(
    files: list[str], records: NDArray, listed: int | None, examines: bool
) -> tuple[int, Literal["foreground", "void"] | None]:
    """The number of classes in a site's masks, and what 255 means in them. `listed` is how many the job gives."""
    counts, inner, colours, has = records["counts"], records["inner"], records["colours"], records["counts"] > 0
    _check_colours(files, np.where(has, colours, _NO_COLOUR), examines)
    largest, limit = (has[:, :_WHITE] * np.arange(_WHITE)).max(1), max(listed or 0, _MOST_UNLISTED)
    is_numbered, has_white, is_bright = (largest > 0) & (largest < limit), has[:, _WHITE], has[:, 128:].any(1)
    if largest.max() < limit and (largest.any() or not has_white.any()):
        if (plain := has_white & has[:, 0] & ~is_numbered).any() and not (has_white & is_numbered).any():
            raise _mixed(files, is_numbered, plain)
        if examines:
            _check_numbers(files, records, listed)
        return max(int(largest.max()) + 1, 2), "void" if has_white.any() else None

    used = np.flatnonzero(has.any(0))
    are_areas = (colours[:, 1:_WHITE] != _NO_COLOUR)[has[:, 1:_WHITE]].any() or _greys_fill_areas(counts, inner)
    if examines:  # a class that few masks have, or that is too thin to have an inside
        flat, greys, shades = inner[:, _GREYS].sum(1), counts[:, _GREYS].sum(1), has[:, _GREYS].any(0).sum()
        are_areas |= ((greys if shades < 3 else flat * (8 * flat > greys)) >= _MORE_THAN_A_SPECK).any()
    if not is_bright.any() or (listed or 2) > 2 or (are_areas and not listed and np.count_nonzero(used) > 1):
        raise InputError(
            f"The masks hold the values {some_of(list(map(str, used)), 8)} (see {files[largest.argmax()]}), which are "
            + (f"not the numbers of {listed} classes" if listed else "neither small class numbers nor black and white")
            + ". Save them with the classes numbered from 0, or with 255 for every object. If these are class numbers, "
            'name them all in data.classes; if all above 127 is one class, set data.classes = ["background", "NAME"].'
        )
    if (numbered := is_numbered & (counts[:, 1:_WHITE].sum(1) >= _MORE_THAN_A_SPECK)).any():
        raise _mixed(files, numbered, is_bright & ~is_numbered)
    return 2, "foreground"


def _mixed(files: list[str], numbered: NDArray, bright: NDArray) -> InputError:
    return InputError(
        f"Some masks hold class numbers ({files[numbered.argmax()]}), and others are black and white "
        f"({files[bright.argmax()]}). Save all as class numbers from 0 with 255 for void, or all with 0 and 255 alone."
    )


def _check_numbers(files: list[str], records: NDArray, listed: int | None) -> None:
    """Refuse small values that may be no class numbers."""
    has, totals = records["counts"][:, 1:_WHITE] > 0, records["counts"].sum(0)
    is_speck = ((20 * totals < totals[1:].sum()) & ~records["inner"].any(0))[1:_WHITE]
    may_be_stray = not listed or totals[1:_WHITE].sum() < _MORE_THAN_A_SPECK
    numbers_objects = len(set(has.sum(1)) - {0}) > 3 and (has[:, 1:] <= has[:, :-1]).all()
    doubts = {
        "hold class numbers, which JPEG and other lossy compression changes": records["lossy"] & has.any(),
        "are all empty, as JPEG leaves small objects of class 1": records["lossy"] & (not listed),
        "have a value only in specks, as JPEG or smooth resizing leaves them": has[:, is_speck].any(1) & may_be_stray,
        "seem to number their objects, and not classes": (has.sum(1) > 3) & (numbers_objects and not listed),
        "never have the value 0, which is the background": has.any(1) & (not totals[0] and not listed),
    }
    for doubt, rows in doubts.items():
        if rows.any():
            cure = "Export them from their source as PNG, with class numbers from 0."
            cure += "" if "lossy" in doubt else " If they are right, name each number in data.classes."
            raise InputError(f"The masks {doubt} (see {files[rows.argmax()]}). {cure}")


def _check_colours(files: list[str], colours: NDArray, examines: bool) -> None:
    """Refuse palettes that disagree. One that was made for each file on its own numbers the classes by chance."""
    usual, first = colours.max(0), colours.argmax(0)  # each value's colour, and a file that has it
    if len(odd := np.argwhere((colours != usual) & (colours != _NO_COLOUR))):
        row, value = odd[0]
        both = f"#{colours[row, value]:06x} in {files[row]} and #{usual[value]:06x} in {files[first[value]]}"
        raise InputError(f"The masks' value {value} is painted {both}. Save all masks with one palette.")
    for one, other in combinations(np.flatnonzero(usual[:_WHITE] > 0), 2):
        if examines and usual[one] == usual[other]:
            both = f"{one} in {files[first[one]]} and {other} in {files[first[other]]}"
            raise InputError(f"The colour #{usual[one]:06x} is number {both}. Save all masks with one palette.")
    if (black := (colours[:, 1:_WHITE] == 0).any(1) & (colours[:, 0] > 0)).any():
        raise InputError(f"In {files[black.argmax()]}, black is not number 0. Save masks with the background first.")


def _palette(records: NDArray, outputs: int, white: str | None, listed: int | None) -> dict[str, int]:
    """The class number of each colour that a site's masks declare, for the sites to compare."""
    colours, has = records["colours"], records["counts"] > 0
    by_number = np.where(has | ~has.any(0), colours, _NO_COLOUR).max(0)[: max(outputs, _MOST_UNLISTED)]
    if white == "foreground":
        by_number = [_NO_COLOUR, _NO_COLOUR if listed else colours[:, _WHITE].max()]
    return {f"#{colour:06x}": number for number, colour in reversed(list(enumerate(by_number))) if colour > 0}


@dataclass(frozen=True, eq=False)
class _MaskedImages:
    """Images with their masks, as a `Pool`."""

    records: NDArray
    classes: NDArray[np.int64]  # for each of a mask's values; -1 is void
    rows: Tensor  # those that belong to this subset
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
        preprocessing, classes = ImagePreprocessing.of(self.data), self.classes.astype(np.int16)  # less to send
        for request in requests:
            rows = self.rows[request.indices].numpy()
            pixels, masks = self.records["image"][rows], classes[self.records["mask"][rows]]
            if request.seed is not None:
                for place, bits in enumerate(sample_bits(request.seed, rows).tolist()):
                    pixels[place] = _augmented(pixels[place], 0, bits, preprocessing)
                    masks[place] = _augmented(masks[place], -1, bits, preprocessing)
            inputs = preprocessing.inputs(send(torch.from_numpy(pixels), device), rows, None)
            batch = Batch.of((inputs,), send(torch.from_numpy(masks), device).long())
            yield replace(batch, full_mask=partial(self._full_mask, rows))

    def _full_mask(self, rows: NDArray, place: int) -> Tensor:
        try:
            return torch.from_numpy(self.classes.astype(np.uint8)[_read_mask(self.files[rows[place]], self.data)[0]])
        except Unreadable as reason:
            raise InputError(f"Cannot read {self.files[rows[place]]} any more: {reason}. Put it back.") from None


def _augmented(array: NDArray, fill: int, bits: int, preprocessing: ImagePreprocessing) -> NDArray:
    """An image or a mask, shifted and flipped as `data.crop` and `data.flip` ask."""
    reach, side = preprocessing.shift if preprocessing.augment and preprocessing.crop else 0, preprocessing.size
    top, left = (part % (2 * reach + 1) for part in (bits >> 1, bits >> 32))
    widths = [(reach, reach), (reach, reach), (0, 0)][: array.ndim]
    padded = np.pad(array, widths, "reflect") if preprocessing.reflect else np.pad(array, widths, constant_values=fill)
    return padded[top : top + side, left : left + side][:, :: -1 if bits & 1 and preprocessing.flip else 1]
