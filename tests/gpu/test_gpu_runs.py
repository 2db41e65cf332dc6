"""Whole commands on GPUs, against the same work on the CPU."""

import os
import re
import sys

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from commands import Command, flags, result, weights
from data_support import write_noise
from engine_ranks import PATH_WITH_NINJA
from in_memory import QUICK, federate
from job_folders import DYING_LOSS, write_job
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import Score

pytestmark = pytest.mark.gpu
with_federation = pytest.mark.xdist_group("gpu-federation")

# With a ReLU or a maximum, a difference in the last bit could switch a gradient on or off.
SMOOTH_MODEL = """
from torch import nn

def build(num_classes, dropout=0.0):
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Dropout(dropout), nn.Linear(288, num_classes))

def with_dropout(num_classes):
    return build(num_classes, 0.2)
"""


def sitefold(*arguments, cwd, settings=None, env=None, status=0):
    """As a module, since there is no `sitefold` program where the package is only on PYTHONPATH."""
    env = {"PATH": PATH_WITH_NINJA} | (env or {})
    command = Command(sys.executable, "-m", "sitefold", *arguments, *flags(settings or {}), cwd=cwd, env=env)
    return command.finish(status)


def placements(run, site):
    """The (device type, backend) pairs that the site's ranks logged."""
    return set(
        re.findall(r"rank \d+ of \d+ on ([a-z]+)\S* over (\w+)", (run / "sites" / site / "site.log").read_text())
    )


def own_gpus(device):
    return {(device, "nccl" if device == "cuda" else "gloo")}


@pytest.fixture(scope="module")
def federation(tmp_path_factory, device):
    """Two sites on one GPU for two rounds, resumed for a third; and the same three rounds, unbroken, on the CPU."""
    folder = tmp_path_factory.mktemp("federation")
    work = QUICK | {"model.name": "smooth:build", "data.augment": True, "train.keep_optimizer": True}
    job = write_job(folder / "job", work, code={"smooth.py": SMOOTH_MODEL})
    sites = {"train.device": device, "sites.site-1.train.ranks": 2, "sites.site-2.train.engine": "deepspeed"}
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    sitefold("run", job, "--out", "run", cwd=folder, settings=sites | {"federation.rounds": 2}, env=first_gpu)
    sitefold("run", job, "--out", "run", "--resume", cwd=folder, settings=sites, env=first_gpu)
    return folder / "run", federate(folder / "reference", job=job)


@with_federation
def test_two_sites_share_a_gpu_and_resume_to_the_weights_of_the_cpu(federation, device):
    run, reference = federation
    sites = [(site["engine"], site["ranks"], site["rounds_joined"]) for site in result(run)["sites"].values()]
    assert sites == [("ddp", 2, 3), ("deepspeed", 1, 3)]
    assert (placements(run, "site-1"), placements(run, "site-2")) == ({(device, "gloo")}, own_gpus(device))
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=1e-5)


@with_federation
def test_evaluate_and_predict_give_the_answers_of_the_cpu(federation, device, tmp_path):
    run, reference = federation
    write_noise(picture := tmp_path / "picture.png", 0, (8, 8))
    used = set()
    with register_module_forward_hook(lambda module, inputs, outputs: used.add(outputs.device.type)):
        model = TrainedModel(run, False, {})
        score, (classes,) = Score.total(model.scores().values()).figures(), model.predict([picture])
    assert used == {device}
    assert score["loss"] == pytest.approx(result(reference)["final"]["loss"], abs=1e-4)
    assert classes == pytest.approx(TrainedModel(reference, False, {}).predict([picture])[0], abs=1e-4)


@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
def test_a_killed_run_goes_on_from_the_middle_of_an_epoch(tmp_path, device, engine):
    settings = {"train.device": device, "train.engine": engine, "train.ranks": 1, "federation.rounds": 1}
    settings |= {"model.name": "smooth:with_dropout", "model.loss": "dying:loss", "data.augment": True}
    # The larger eps keeps Adam from magnifying the last bits, which on a GPU may differ from run to run.
    settings |= {"train.optimizer": "adam", "train.lr": 0.003, "train.eps": 1e-4}
    settings |= {"train.steps": 20, "train.checkpoint_every": 7}
    write_job(tmp_path / "job", settings, code={"smooth.py": SMOOTH_MODEL, "dying.py": DYING_LOSS})
    assert "SIGKILL" in sitefold("train", "job", "--out", "run", cwd=tmp_path, env={"LAST_STEP": 10}, status=1)
    sitefold("train", "job", "--out", "run", "--resume", cwd=tmp_path)
    assert "Going on from the checkpoint after step 7" in (tmp_path / "run/sites/local/site.log").read_text()
    sitefold("train", "job", "--out", "unbroken", cwd=tmp_path)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "setup",
    [{"train.precision": "fp16"}, {"train.precision": "fp16", "train.engine": "deepspeed"}, {"train.compile": True}],
    ids=["ddp-fp16", "deepspeed-fp16", "compiled"],
)
def test_the_demo_learns_on_every_gpu(tmp_path, device, setup):
    settings = setup | {"train.ranks": "auto", "train.device": device, "federation.rounds": 2}
    sitefold("train", "digits_ddp", "--out", "run", cwd=tmp_path, settings=settings)
    stored = result(tmp_path / "run")
    assert stored["final"]["accuracy"] > 0.9
    assert placements(tmp_path / "run", "local") == own_gpus(device)
    if device == "cuda":
        site = stored["sites"]["local"]
        assert (site["precision"], site["ranks"]) == (setup.get("train.precision", "fp32"), torch.cuda.device_count())
