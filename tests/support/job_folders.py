"""Job folders and image folders for tests."""

import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from sitefold.config.job import open_job
from sitefold.runs.job_copy import copy_job

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
PREAMBLE = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

def noise(train, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(train)))

def load(path, train):
    x = noise(train, 24, 8)
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())

def build(n):
    return nn.Linear(8, n)
"""
DYING_LOSS = """
import itertools, os, signal
from torch.nn.functional import cross_entropy

steps = itertools.count(1)

def loss(outputs, labels):
    if outputs.requires_grad and next(steps) == int(os.environ.get("LAST_STEP", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    return cross_entropy(outputs, labels)
"""
NORMED_MODEL = """
from torch import nn

def build(num_classes):
    features = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return nn.Sequential(*features, nn.Linear(288, num_classes))
"""


def write_job(folder, settings=None, base="digits_ddp", code=None):
    copy_job(open_job(base, settings, data_is_here=False), folder, "test_job")
    for name, text in (code or {}).items():
        (folder / "app/custom" / name).write_text(text)
    return folder


def write_saboteur_job(folder, settings):
    write_job(folder, settings | {"model.loss": "saboteur:loss"})
    shutil.copy(Path(__file__).with_name("saboteur.py"), folder / "app/custom")
    return folder


def write_images(folder, classes, count=10):
    """`classes` maps a folder's name to the colour that its noisy pictures have."""
    rng = np.random.default_rng(len(str(folder)))
    for name, colour in classes.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.clip(COLOURS[colour] + rng.integers(-30, 30, (12, 12, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"patient-{number}.png")
    return folder


def write_own_job(folder, code, settings=None):
    """`code` has `build` and `load`. "MINE" in a setting stands for its module, which no other test has imported."""
    name = f"mine_{uuid.uuid4().hex}"
    settings = {"model.name": "MINE:build", "data.name": "MINE:load"} | (settings or {})
    named = {key: value.replace("MINE", name) if isinstance(value, str) else value for key, value in settings.items()}
    exec(PREAMBLE + code, namespace := {})
    return write_job(folder, named, code={f"{name}.py": PREAMBLE + code}), SimpleNamespace(**namespace)
