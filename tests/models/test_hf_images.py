"""An `hf:` model gets what its own image processor would give it."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from data_support import write_noise
from sitefold.config.schema import Data, Settings
from sitefold.data import in_run
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.source import prepare_files
from sitefold.errors import InputError
from sitefold.models.hf_models import PROCESSOR_FILE, image_preprocessing, processor_config

SQUARE = {"size": {"height": 16, "width": 16}}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}


def write_base(folder, kind, told, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "vit", "image_size": 16} | config))
    (folder / PROCESSOR_FILE).write_text(json.dumps({"image_processor_type": f"{kind}ImageProcessor"} | told))


def processed(folder, picture):
    return transformers.AutoImageProcessor.from_pretrained(folder)(picture, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize(
    ("kind", "told", "mode"),
    [
        ("ViT", SQUARE, "RGB"),
        ("ViT", {"size": 16, "do_normalize": False}, "RGB"),
        ("ViT", SQUARE | {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 56]}, "RGB"),
        ("ViT", SQUARE | {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}, "RGB"),
        ("ViT", {"do_resize": False}, "RGB"),
        ("ViT", SQUARE | {"image_mean": [0.3], "image_std": [0.2]}, "L"),
        ("CLIP", CROPPED, "RGB"),
        ("MobileViT", CROPPED, "RGB"),
        ("MobileViT", CROPPED | {"do_flip_channel_order": False}, "RGB"),
        ("EfficientNet", SQUARE | {"include_top": True, "rescale_offset": True, "rescale_factor": 1 / 127.5}, "RGB"),
    ],
)
def test_inputs_are_the_processors_and_an_export_gives_them_too(tmp_path, kind, told, mode):
    write_base(tmp_path, kind, told, num_channels=len(mode))
    write_noise(path := tmp_path / "a.png", 0, (16, 16))
    data = in_run(Settings(data=Data(name="folder")), image_preprocessing(tmp_path, any_size=False)).data
    expected = processed(tmp_path, Image.open(path).convert(mode))
    torch.testing.assert_close(prepare_files(data, [path]), expected, atol=1e-4, rtol=1e-4)

    (tmp_path / PROCESSOR_FILE).write_text(json.dumps(processor_config(ImagePreprocessing.of(data))))
    Image.fromarray(np.array(Image.open(path))[:4, :4]).resize((50, 20), Image.Resampling.BICUBIC).save(path)
    exported = processed(tmp_path, Image.open(path).convert(mode))
    assert (prepare_files(data, [path]) - exported).abs().max() < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("kind", "told", "reason"),
    [
        ("ViT", {"size": {"height": 32, "width": 16}}, r"16 × 32, which are not square.*data\.image_size"),
        ("Bit", CROPPED | {"crop_size": {"height": 24, "width": 24}}, "pads pictures"),
        ("Siglip2", {}, "which are no pictures"),
        ("Unheard", {"auto_map": {"AutoImageProcessor": "own.Unheard"}, "size": "large"}, "gives no pixel_values"),
    ],
)
def test_what_cannot_be_done_is_named(tmp_path, kind, told, reason):
    write_base(tmp_path, kind, told)
    with pytest.raises(InputError, match=f"{reason}.*my_file:load"):
        image_preprocessing(tmp_path, any_size=False)
