"""Which rules turn a file into pixels, and the ways in which that fails. A warm start needs this, so no Pillow here."""

from dataclasses import dataclass
from typing import Literal

from sitefold.data.preprocessing import preprocessing_of
from sitefold.settings.schema import Data

IMAGE_DATA = ("cifar10", "mnist", "digits", "folder")
VOLUME_CURE = 'Save the slices as single images, or read volumes in a loader of your own: data.name = "my_file:load"'


class Unreadable(Exception):
    """Its message is the reason, without the file's name."""


class Refused(Unreadable):
    """The file is sound, and a setting or a package is missing, so `data.skip_unreadable` does not pass over it."""


@dataclass(frozen=True)
class Decoding:
    """All that decides a file's pixels at full size."""

    intensity: Literal["percentile"] | tuple[float, ...] | None = None
    medical: bool = True  # False in version 1: no DICOM, a stack's first page, and 16 bits always divided by 65,535
    all_padding: bool = True  # False before version 3: DICOM's counts only as a whole number of the pixels' own sign

    @classmethod
    def of(cls, data: Data) -> "Decoding":
        intensity = tuple(data.intensity) if isinstance(data.intensity, list) else data.intensity
        version = preprocessing_of(data).version
        return cls(intensity, version > 1 or intensity is not None, version > 2)


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise Unreadable(f"it has more pixels than data.max_pixels = {max_pixels:,} ({width:,} × {height:,})")


def volume(kind: str) -> Unreadable:
    return Unreadable(f"it is a volume ({kind}), not one image. {VOLUME_CURE}")
