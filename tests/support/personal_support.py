"""A job with `model.local` for two unlike sites, and each site's own weights."""

from pathlib import Path

from commands import weights
from in_memory import QUICK
from job_folders import write_own_job

SITES = {"site-1": 24, "site-2": 40}
LOCAL = ["norm", "*d.bias"]
CODE = """
from collections import OrderedDict
from pathlib import Path

def load(path, train):
    count = int(Path(path).name)
    x = noise(train, count, 8)
    return TensorDataset(x * count / 16 + count / 24, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())

def build(n):
    layers = OrderedDict(stem=nn.Linear(8, 6), norm=nn.BatchNorm1d(6), bend=nn.Tanh(), head=nn.Linear(6, n))
    return nn.Sequential(layers)
"""


def scanners(folder, more=None, code=""):
    """Two sites whose inputs have other units. Each step takes all of a site's data, so its order does not matter."""
    paths = {f"sites.{site}.data.path": str(folder / str(count)) for site, count in SITES.items()}
    for path in paths.values():
        Path(path).mkdir(parents=True)
    train = {"train.batch_size": 40, "train.lr": 0.1, "train.momentum": 0.0, "model.local": LOCAL}
    return write_own_job(folder / "job", CODE + code, QUICK | paths | train | (more or {}))


def own(run, site, name="model"):
    return weights(run / "sites" / site, name)
