"""The images that `predict` is given: files, and folders of them."""

import sys
from pathlib import Path

from sitefold.data.images.walking import walk
from sitefold.errors import InputError


def image_files(given: list[Path]) -> list[Path]:
    return [file for path in given for file in (_images_under(path) if path.is_dir() else [path])]


def _images_under(folder: Path) -> list[Path]:
    tree = walk(folder)
    for note in tree.notes:
        print(f"Note: {note}", file=sys.stderr)
    if not (files := [folder / image for images in tree.images.values() for image in images]):
        raise InputError(f"{folder} holds no images. Give image files, or a folder that has some.")
    return files
