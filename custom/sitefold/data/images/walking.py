"""Finding the image files under a folder, and leaving out what is hidden or litter."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from sitefold.errors import InputError

# Formats that cannot be read are here too, so that such pictures are named instead of passed over.
IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".png", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
)
DEEPEST_FOLDER = 100
_HIDDEN_STARTS = (".", "~$")
_LITTER = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found", "paxheader"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "pax_global_header"),
}


@dataclass
class Tree:
    """Paths are relative to the root, with forward slashes, and in an order that no file system changes."""

    images: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # each folder's parts, to its own images
    others: list[str] = field(default_factory=list)


def walk(root: Path) -> Tree:
    tree = Tree()
    _visit(root, (), frozenset(), tree)
    return tree


def _visit(folder: Path, parts: tuple[str, ...], ancestors: frozenset[Path], tree: Tree) -> None:
    real = folder.resolve()
    if real in ancestors:  # a link back up
        return
    if len(parts) > DEEPEST_FOLDER:
        top = folder.parents[len(parts) - 2]
        raise InputError(f"The folders in {top} are nested more than {DEEPEST_FOLDER} deep, the limit. Flatten them.")
    prefix = "".join(f"{part}/" for part in parts)
    images, others, folders = [], [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                lower = name.lower()
                if name.startswith(_HIDDEN_STARTS) or lower in _LITTER:
                    continue
                if entry.is_dir():
                    folders.append(name)
                elif lower.endswith(IMAGE_ENDINGS):
                    images.append(prefix + name)
                else:
                    others.append(prefix + name)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from None
    tree.images[parts] = sorted(images)
    tree.others += sorted(others)
    for name in sorted(folders):
        _visit(folder / name, (*parts, name), ancestors | {real}, tree)
