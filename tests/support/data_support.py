"""Small real image files, and reading samples back as pixels."""

import sys
import types

import numpy as np
import pydicom
import torch
from PIL import Image

from sitefold.config.schema import Data
from sitefold.data.base import Request
from sitefold.data.source import open_source

CPU = torch.device("cpu")


def write_image(path, shade=0, size=(8, 8)):
    """A lossless picture of one grey, so that a sample shows which file it came from."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade,) * 3).save(path, "PNG")


def write_images(root, files):
    """The first file has the shade 1, the second 2, and so on."""
    for shade, file in enumerate(files, 1):
        write_image(root / file, shade)


def write_noise(path, seed, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(1, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def folder_data(root, **settings):
    return Data(**{"name": "folder", "path": str(root), "image_size": 8, "normalize": "unit", **settings})


def user_data(monkeypatch, load, **settings):
    monkeypatch.setitem(sys.modules, "their_data", types.SimpleNamespace(load=load))
    return Data(name="their_data:load", **settings)


def whole(data, seed=0):
    source = open_source(data, seed)
    return source.site_data(source.summary(), 0, 1)


def read(samples, indices=None, seed=None, device=CPU):
    indices = torch.arange(len(samples)) if indices is None else torch.as_tensor(indices)
    return next(samples.batches([Request(indices, seed)], device))


def shades(samples, classes):
    """Each sample's shade, to the name of its class."""
    if not len(samples):
        return {}
    batch = read(samples)
    greys = (batch.inputs[0][:, 0, 0, 0] * 255).round().int().tolist()
    assert len(set(greys)) == len(greys)
    return {grey: classes[label] for grey, label in zip(greys, batch.labels, strict=True)}


def contents(root, **settings):
    """The shades and classes of the training and of the test samples."""
    source = open_source(folder_data(root, **settings), 0)
    site = source.site_data(source.summary(), 0, 1)
    return shades(site.train, source.summary().classes), shades(site.test, source.summary().classes)


def write_dicom(path, stored, shown_as="MONOCHROME2", bits=12, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(stored, shown_as, bits)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
