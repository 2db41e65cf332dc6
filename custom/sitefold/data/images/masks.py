"""Decoding a mask into its values from 0 to 255, and deciding what the values of a site's masks mean."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.images.decoding import Unreadable, check_size, volume
from sitefold.data.images.pictures import as_unreadable
from sitefold.data.names import some_of
from sitefold.errors import InputError

_FORMATS = ("PNG", "TIFF", "GIF", "BMP", "JPEG", "PPM", "WEBP")
_PACKING = np.array([1 << 16, 1 << 8, 1], np.int32)
Values = NDArray[np.uint8]
Colours = NDArray[np.int32]  # each value's, as 0xRRGGBB; _NO_COLOUR where the file has none for it
_WHITE, _NO_COLOUR = 255, -1
_BRIGHT = 128
_GREYS = slice(16, 240)  # JPEG may shift whole areas of black and white a little
_MOST_UNLISTED_CLASSES = 32  # larger numbers are likelier to be shades of grey, or one for each object
_MORE_THAN_A_SPECK = 16  # pixels
_ONE_WAY = "Save all masks in one way: as class numbers from 0 with 255 for void, or with 0 and 255 alone."


def read_mask(path: Path, data: Data) -> tuple[Values, Colours, bool]:
    """A mask's values, their colours, and whether the file's compression is lossy."""
    with as_unreadable(data.max_pixels), Image.open(path, formats=_FORMATS) as image:
        check_size(image.width, image.height, data.max_pixels)
        if (pages := getattr(image, "n_frames", 1)) > 1:
            raise volume(f"{pages} pages")
        image.load()  # which turns a TIFF upright
        ImageOps.exif_transpose(image, in_place=True)
        read = _of_palette(image, rules_of(data).examines_data) if image.mode == "P" else _of_pixels(image)
        is_lossy_webp = image.format == "WEBP" and b"VP8L" not in path.read_bytes()  # Pillow does not tell
        return *read, is_lossy_webp or "jpeg" in str(image.info.get("compression", image.format)).lower()


def count_values(values: Values, examines: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The pixels of each value, and those of them whose four neighbours have it too: an edge's greys have few."""
    framed = np.pad(values, 1, "edge")
    neighbours = framed[:-2, 1:-1], framed[2:, 1:-1], framed[1:-1, :-2], framed[1:-1, 2:]
    noise = values // 16 if examines else 0  # as JPEG leaves it in an area of one grey
    is_inner = np.logical_and.reduce([np.maximum(values, one) - np.minimum(values, one) <= noise for one in neighbours])
    return np.bincount(values.ravel(), minlength=256), np.bincount(values[is_inner], minlength=256)


def _of_palette(image: Image.Image, examines: bool) -> tuple[Values, Colours]:
    """The indices, unless the palette only packs a picture in greys, as GIF and PNG optimisers do."""
    indices, given = np.asarray(image), np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(given)] = given
    if (palette != palette[:, :1]).any():
        return indices, palette @ _PACKING
    greys, used = palette[:, 0], np.unique(indices)
    has_edges = len(used) > 2 and not _are_greys_areas(*count_values(greys[indices], examines))
    are_values = np.isin(greys, range(1, _MOST_UNLISTED_CLASSES)).any() or np.isin(greys, (0, _WHITE)).all()
    if len(np.unique(greys[used])) == len(used) and (greys[0] > 0 or has_edges or (are_values and examines)):
        return greys[indices], _colourless()
    return indices, palette @ _PACKING if examines else _colourless()


def _of_pixels(image: Image.Image) -> tuple[Values, Colours]:
    colours = _colourless()
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), colours
    if len(image.getbands()) == 1:
        return _of_numbers(np.asarray(image)), colours
    pixels = np.asarray(image.convert("RGBA"))
    shown, alpha = pixels[..., :3] * (pixels[..., 3:] > 0), pixels[..., 3]
    paints = np.unique((shown @ _PACKING)[shown.any(2)])
    if (shown != shown[..., :1]).any():
        if len(paints) > 1:
            raise Unreadable(
                f"it is painted in {len(paints):,} colours, and does not say which is which class. "
                "Save class numbers, as a palette or greyscale PNG"
            )
        colours[_WHITE] = paints[0]
        return alpha * shown.any(2), colours
    if not len(paints) and alpha.min() < alpha.max():  # painted in black on a clear ground
        return alpha, colours
    return (shown[..., 0].astype(np.int32) * alpha // _WHITE).astype(np.uint8), colours


def _of_numbers(numbers: NDArray) -> Values:
    """From 16 or 32 bits. What is negative or 65,535 stands for 255."""
    values = np.where((numbers < 0) | (numbers == 65535), np.int32(_WHITE), numbers)
    if not ((values <= _WHITE) & (values == values.round())).all():
        raise Unreadable(
            f"its values run from {numbers.min():g} to {numbers.max():g}, and are not all class numbers. "
            "Save it in 8 bits, with class numbers or with 0 and 255"
        )
    return values.astype(np.uint8)


def _colourless() -> Colours:
    return np.full(256, _NO_COLOUR, np.int32)


@dataclass(frozen=True)
class Rule:
    """What the values of a site's masks mean. One rule holds for all, since 255 may be the foreground or void."""

    classes: NDArray[np.int64]  # for each value; -1 is void
    outputs: int
    white: Literal["foreground", "void"] | None  # what 255 means, where any mask has it or the like

    def __str__(self) -> str:
        if self.white == "foreground":
            return "In the masks, what is above 127 is taken as the foreground, class 1."
        void = ", and 255 as void: neither trained on nor scored" if self.white else ""
        return f"The masks' values are taken as the classes 0 (the background) to {self.outputs - 1}{void}."


def rule_for(files: list[str], records: NDArray, listed: int | None, examines: bool) -> Rule:
    """The rule that fits these masks, from a record of each. `listed` is how many classes the job gives."""
    counts, inner, colours = records["counts"], records["inner"], records["colours"]
    has, values = counts > 0, np.arange(256)
    _check_colours(files, np.where(has, colours, _NO_COLOUR), examines)
    largest = (has[:, :_WHITE] * values[:_WHITE]).max(1)  # of each mask, but for 255
    limit = max(listed or 0, _MOST_UNLISTED_CLASSES)
    is_numbered, has_white = (largest > 0) & (largest < limit), has[:, _WHITE]
    if largest.max() < limit and (largest.any() or not has_white.any()):
        plain = has_white & has[:, 0] & ~is_numbered
        if plain.any() and not (has_white & is_numbered).any():
            raise _mixed(files, is_numbered, plain)
        if examines:
            _check_numbers(files, records, listed)
        outputs = max(int(largest.max()) + 1, 2)
        return Rule(np.where(values == _WHITE, -1, values), outputs, "void" if has_white.any() else None)

    used, is_bright = np.flatnonzero(has.any(0)), has[:, _BRIGHT:].any(1)
    is_coloured = (colours[:, 1:_WHITE] != _NO_COLOUR)[has[:, 1:_WHITE]].any()
    are_areas = is_coloured or _are_greys_areas(counts, inner)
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
    return Rule((values >= _BRIGHT).astype(np.int64), 2, "foreground")


def _are_greys_areas(counts: NDArray, inner: NDArray) -> bool:
    """Whether greys fill areas, as classes do. Resizing and JPEG leave them only along edges."""
    return bool(2 * inner[..., _GREYS].sum() > counts[..., _GREYS].sum())


def _mixed(files: list[str], numbered: NDArray[np.bool_], bright: NDArray[np.bool_]) -> InputError:
    first, second = (some_of([files[row] for row in np.flatnonzero(rows)], 3) for rows in (numbered, bright))
    return InputError(f"Some masks hold class numbers ({first}), and others are black and white ({second}). {_ONE_WAY}")


def palette_of(records: NDArray, rule: Rule, listed: int | None) -> dict[str, int]:
    """The class number of each colour that a site's masks declare, for the sites to compare."""
    colours, has = records["colours"], records["counts"] > 0
    by_number = np.where(has | ~has.any(0), colours, _NO_COLOUR).max(0)[: max(rule.outputs, _MOST_UNLISTED_CLASSES)]
    if rule.white == "foreground":
        by_number = [_NO_COLOUR, _NO_COLOUR if listed else colours[:, _WHITE].max()]
    return {f"#{colour:06x}": number for number, colour in reversed(list(enumerate(by_number))) if colour > 0}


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
            raise InputError(
                f"The masks {doubt} (see {files[rows.argmax()]}). Export them from their source as PNG, with class "
                "numbers from 0." + " If they are right, name each number in data.classes." * ("lossy" not in doubt)
            )


def _check_colours(files: list[str], colours: NDArray, examines: bool) -> None:
    """Refuse palettes that disagree. One that was made for each file on its own numbers the classes by chance."""
    for value in np.flatnonzero((colours != _NO_COLOUR).any(0)):
        rows = np.flatnonzero(colours[:, value] != _NO_COLOUR)
        if len(others := rows[colours[rows, value] != colours[rows[0], value]]):
            both = " and ".join(f"#{colours[row, value]:06x} in {files[row]}" for row in (rows[0], others[0]))
            raise InputError(f"The masks' value {value} is painted {both}. Save all masks with one palette.")
    numbers = np.flatnonzero(colours[:, :_WHITE].max(0) > 0)
    for one, other in combinations(numbers if examines else (), 2):
        if (colour := colours[:, one].max()) == colours[:, other].max():
            both = " and ".join(f"{value} in {files[colours[:, value].argmax()]}" for value in (one, other))
            raise InputError(f"The colour #{colour:06x} is number {both}. Save all masks with one palette.")
    if (black := (colours[:, 1:_WHITE] == 0).any(1) & (colours[:, 0] > 0)).any():
        raise InputError(
            f"In the palette of {files[black.argmax()]}, black is not number 0, which is the background. "
            "Save the masks with the background first."
        )
