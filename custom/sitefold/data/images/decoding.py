"""The rules that turn an image file's values into 256 shades. A warm start needs them, so no Pillow here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.names import counted, some_of
from sitefold.errors import InputError

VOLUME_CURE = 'Save the slices as single images, or read volumes in a loader of your own: data.name = "my_file:load"'
_PERCENTILES = (0.5, 99.5)
_MOST_SAMPLED = 2**20  # pixels, for a percentile or a share
_OVERSHOOT = 0.01  # rounding pushes floats a little past 0 and 1
_FEWEST_SHADES, _DIM_SHADES = 16, 64  # what 12 and 14 bits give, saved as 16
_NEARLY_ALL_PIXELS, _NEARLY_ALL_IMAGES = 0.99, 0.9
_CURE = 'Set data.intensity to a window such as {}, or to "percentile" for each image\'s own range'


class Unreadable(Exception):
    """A file that cannot be decoded. The message is the reason, without the file's name."""


class Refused(Unreadable):
    """The file is sound, and a setting or a package is missing, so `data.skip_unreadable` does not pass over it."""


@dataclass(frozen=True)
class Decoding:
    """All that decides a file's pixels at full size."""

    intensity: Literal["percentile"] | tuple[float, ...] | None = None
    medical: bool = True  # see `Rules.medical_images`
    all_padding: bool = True  # else DICOM's counts only as a whole number of the pixels' own sign

    @classmethod
    def of(cls, data: Data) -> "Decoding":
        intensity = tuple(data.intensity) if isinstance(data.intensity, list) else data.intensity
        rules = rules_of(data)
        return cls(intensity, rules.medical_images or intensity is not None, rules.examines_data)


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise Unreadable(f"it has more pixels than data.max_pixels = {max_pixels:,} ({width:,} × {height:,})")


def volume(kind: str) -> Unreadable:
    return Unreadable(f"it is a volume ({kind}), not one image. {VOLUME_CURE}")


@dataclass(frozen=True)
class Scan:
    """An image with the values that its file gives."""

    values: NDArray  # HW, or HW3
    top: float | None  # the end of the scale that starts at 0; None where the values are measurements, as in CT
    zero_is_white: bool = False
    alpha: NDArray | None = None  # on the same scale
    orientation: int = 1  # as in EXIF


class Contrast(IntEnum):
    EIGHT_BIT = 0
    KEPT = 1
    DIM = 2  # with no setting, it stays in the first quarter of its scale
    LOST = 3  # with no setting, it would have hardly any shades
    MISSED = 4  # by the window
    CONSTANT = 5  # so it has no percentiles


class Reading(NamedTuple):
    """An image's range of values, and what is left of its contrast in 256 shades."""

    contrast: Contrast = Contrast.EIGHT_BIT
    low: float = 0.0
    high: float = 0.0


def to_shades(scan: Scan, decoding: Decoding) -> tuple[NDArray[np.uint8], Reading]:
    """The window applies to the file's own values, and black and white change places after it."""
    values = scan.values
    known = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not known.size:
        raise Unreadable("none of its pixels is a finite number")
    low, high = float(known.min()), float(known.max())
    if values.dtype in (np.uint8, np.bool_) and scan.top:
        start, end, contrast = 0.0, scan.top, Contrast.EIGHT_BIT
    else:
        start, end, contrast = _window(scan, decoding, known, low, high)
    shades: NDArray[np.floating] = values.astype(np.float32 if values.itemsize <= 2 else np.float64)
    shades -= start
    shades /= end - start
    np.rint(np.multiply(shades.clip(0, 1, out=shades), 255, out=shades), out=shades)
    if scan.zero_is_white:
        np.subtract(255, shades, out=shades)
    if values.dtype.kind == "f":
        shades[np.isnan(shades)] = 0
    return shades.astype(np.uint8), Reading(contrast, low, high)


def _window(scan: Scan, decoding: Decoding, known: NDArray, low: float, high: float) -> tuple[float, float, Contrast]:
    if decoding.intensity is None:
        return _whole_scale(scan, known, low, high)
    if known.size > _MOST_SAMPLED:  # not a stride, which could meet one column or one colour only
        known = known[np.random.default_rng(0).integers(known.size, size=_MOST_SAMPLED // 4)]
    if decoding.intensity != "percentile":
        start, end = decoding.intensity
        missed = np.mean((known < start) | (known > end)) > _NEARLY_ALL_PIXELS
        return start, end, Contrast.MISSED if missed else Contrast.KEPT
    if low == high:
        return low, low + max(1, abs(low)), Contrast.CONSTANT
    start, end = np.percentile(known.astype(np.float64), _PERCENTILES).tolist()
    return (start, end, Contrast.KEPT) if start < end else (low, high, Contrast.KEPT)  # a few spots on a flat ground


def _whole_scale(scan: Scan, known: NDArray, low: float, high: float) -> tuple[float, float, Contrast]:
    slack = _OVERSHOOT if scan.top == 1 else 0
    if scan.top is None or low < -slack or high > scan.top + slack:
        raise Refused(
            f"its values run from {low:g} to {high:g}, on no fixed scale from black to white. "
            + _CURE.format("[-1000, 400] for CT")  # one file's range would mislead
        )
    shade = scan.top / 256
    lost = 0 < ((high - low) or high) <= _FEWEST_SHADES * shade
    dim = scan.top > 1 and 0 < high < _DIM_SHADES * shade
    if not (lost or dim) or _is_from_eight_bits(known, scan.top):
        return 0, scan.top, Contrast.KEPT
    return 0, scan.top, Contrast.LOST if lost else Contrast.DIM


def _is_from_eight_bits(known: NDArray, top: float) -> bool:
    """Then it is dark or flat by nature, and 256 shades hold all of it."""
    shades = known * (255 / top)
    return top in (1, 65535) and shades.max() >= 0.5 and bool(np.abs(shades - np.rint(shades)).max() < 1e-4)


def _around(low: float, high: float) -> str:
    """A window of round numbers that holds these."""
    step = 10.0 ** math.floor(math.log10((high - low) or abs(high) or 1) - 1)
    return f"[{math.floor(low / step) * step:g}, {(math.floor(high / step) + 1) * step:g}]"


def judge(readings: NDArray, files: Sequence[str], decoding: Decoding, whole_set: bool = True) -> list[str]:
    """Refuse or note lost contrast, from each file's `Reading`. One dim or empty slice is no cause to refuse."""
    kinds = readings[:, 0]
    deep = readings[kinds != Contrast.EIGHT_BIT]
    if not len(deep):
        unused = decoding.intensity and whole_set and len(files)
        return ["data.intensity does nothing here: no image has more than 8 bits."] if unused else []
    poor = np.flatnonzero(kinds > Contrast.KEPT)
    if not len(poor):
        return []
    low, high = readings[poor, 1].min(), readings[poor, 2].max()
    which = f"{len(poor):,} of {counted(len(deep), 'image')} with more than 8 bits "
    which += f"({some_of([files[index] for index in poor.tolist()], 3)})"
    values = f"Their values run from {low:g} to {high:g}. {_CURE.format(_around(deep[:, 1].min(), deep[:, 2].max()))}."
    if decoding.intensity == "percentile":
        return [f"Of one value throughout, and so blank: {which}. A window as data.intensity keeps them apart."]
    if decoding.intensity is None:
        text = f"The whole scale of their format leaves little contrast in {which}. {values}"
        refused = Contrast.LOST in kinds or (whole_set and len(poor) > len(deep) / 2)
    else:
        start, end = decoding.intensity
        text = f"data.intensity = [{start:g}, {end:g}] misses nearly all pixels of {which}. {values}"
        refused = whole_set and len(poor) > _NEARLY_ALL_IMAGES * len(deep)
    if refused:
        raise InputError(text)
    return [text]
