"""Folders of images with masks: a red and a blue box on noise."""

import numpy as np
from PIL import Image

_PAINTS = np.array([(40, 40, 40), (210, 40, 40), (40, 40, 210)])


def boxes(seed, size=(16, 16), classes=2):
    """An image, and its class numbers."""
    rng, (width, height) = np.random.default_rng(seed), size
    mask = np.zeros((height, width), np.uint8)
    for number in range(1, classes):
        top, left = rng.integers(0, height // 2), rng.integers(0, width // 2)
        mask[top : top + height // 3, left : left + width // 2] = number
    return (_PAINTS[mask] + rng.integers(-40, 40, (height, width, 3))).astype(np.uint8), mask


def write_pairs(folder, seeds=range(4), form=Image.fromarray, name="{}.png", **shape):
    """`form` makes the picture that is saved of a mask. Returns the masks as they were before."""
    masks = []
    for role in ("images", "masks"):
        (folder / role).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        pixels, mask = boxes(seed, **shape)
        Image.fromarray(pixels).save(folder / "images" / f"case-{seed:02}.png")
        form(mask.copy()).save(folder / "masks" / name.format(f"case-{seed:02}"))
        masks.append(mask)
    return np.stack(masks)


def with_void(mask):
    mask[:2] = 255
    return Image.fromarray(mask)


def write_site(folder, first=0, **how):
    write_pairs(folder / "train", range(first, first + 10), **how)
    write_pairs(folder / "test", range(first + 10, first + 15), **how)
    return folder


def segment_settings(path):
    data = {"data.name": "folder", "data.path": str(path), "data.image_size": 16}
    return data | {"model.name": "unet", "model.widths": [8, 8], "train.batch_size": 5}
