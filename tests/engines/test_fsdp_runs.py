"""Whole runs under FSDP2, with real ranks: beside other engines, killed and resumed, and in a script."""

import pytest
import torch

from commands import assert_same_bits, result, sitefold, weights
from in_memory import federate
from job_folders import write_job
from sitefold.config.engines import ENGINES
from sitefold.config.job import open_job
from sitefold.config.schema import Train
from sitefold.errors import InputError

# The second linear layer is large enough to be gathered apart, and its rows do not divide by two ranks.
MODEL = """
import itertools, os, signal, torch
from torch import nn

steps = itertools.count(1)

def build(classes):
    norm = nn.BatchNorm1d(321) if os.environ.get("NORM") else nn.Identity()
    layers = nn.Linear(64, 321), norm, nn.Tanh(), nn.Linear(321, 321), nn.Tanh(), nn.Linear(321, classes)
    return nn.Sequential(nn.Flatten(), *layers)

def loss(outputs, labels):
    if outputs.requires_grad and next(steps) == int(os.environ.get("LAST_STEP", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    return nn.functional.cross_entropy(outputs, labels)
"""
SCRIPT = """
import os, sitefold, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
x, y = torch.randn(16, 4), torch.randint(3, (16,))
for part in (model[0], model):
    fully_shard(part, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
session = sitefold.Session(model, optimizer, torch.utils.data.TensorDataset(x[:5], y[:5]))
rows = slice(torch.distributed.get_rank(), None, 2)
for this in session.rounds():
    assert this.number != int(os.environ.get("LAST_ROUND", 0))
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    session.send(samples=16)
"""
SMALL = {"model.name": "wide:build", "data.limit": 63, "train.batch_size": 20, "train.steps": 5, "train.device": "cpu"}
SMALL |= {"federation.rounds": 2, "train.threads": 1, "train.ranks": 2}


def test_every_engine_is_declared():
    assert set(Train.model_fields["engine"].annotation.__args__) == set(ENGINES)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train.precision": "fp16"}, "no loss scaling.*bf16"),
        ({"train.compile": True}, "train.compile works only"),
        ({"privacy.epsilon": 1.0}, 'needs whole parameters.*"ddp"'),
    ],
)
def test_what_fsdp_cannot_do_is_refused_before_a_run(settings, words):
    with pytest.raises(InputError, match=words):
        open_job("digits_ddp", settings | {"train.engine": "fsdp"}).site_settings("site-1")


@pytest.mark.lengthy
def test_fsdp_mixes_with_ddp_and_zero(tmp_path):
    settings = SMALL | {"federation.sites": 4, "federation.strategy": "scaffold", "model.local": ["6.bias"]}
    settings |= {"train.optimizer": "sgd", "train.clip": 1.0, "train.ranks": 1}
    job = write_job(tmp_path / "job", settings, code={"wide.py": MODEL})
    engines = {f"sites.site-{n}.train.engine": name for n, name in enumerate(("fsdp", "fsdp", "deepspeed"), 1)}
    sitefold("run", job, "--out", "run", cwd=tmp_path, settings=engines | {"sites.site-1.train.ranks": 2})
    stored, reference = result(tmp_path / "run"), federate(tmp_path / "reference", settings, job)
    found = [(site["engine"], site["ranks"]) for site in stored["sites"].values()]
    assert found == [("fsdp", 2), ("fsdp", 1), ("deepspeed", 1), ("ddp", 1)]
    torch.testing.assert_close(weights(tmp_path / "run"), weights(reference), rtol=0, atol=1e-5)
    for key in ("samples", "loss"):
        assert stored["final"][key] == pytest.approx(result(reference)["final"][key], abs=1e-5)


@pytest.mark.lengthy
def test_a_killed_run_goes_on_in_mid_round_with_its_kept_optimizer(tmp_path):
    settings = SMALL | {"train.engine": "fsdp", "train.optimizer": "adam", "train.lr": 0.003, "train.precision": "bf16"}
    settings |= {"train.keep_optimizer": True, "train.checkpoint_every": 2, "model.loss": "wide:loss"}
    write_job(tmp_path / "job", settings | {"federation.rounds": 3}, code={"wide.py": MODEL})
    sitefold("train", "job", "--out", "run", cwd=tmp_path, env={"NORM": 1, "LAST_STEP": 10}, status=1)
    sitefold("train", "job", "--out", "run", "--resume", cwd=tmp_path, env={"NORM": 1})
    assert "Going on from the checkpoint after step 8" in (tmp_path / "run/sites/local/site.log").read_text()
    sitefold("train", "job", "--out", "unbroken", cwd=tmp_path, env={"NORM": 1})
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.lengthy
def test_a_script_is_scored_and_resumes_with_its_kept_optimizer(tmp_path):
    settings = {"federation.rounds": 3, "train.ranks": 2, "train.threads": 1, "train.keep_optimizer": True}
    write_job(tmp_path / "job", settings | {"train.device": "cpu"}, "script_ddp", {"train.py": SCRIPT})
    sitefold("train", "job", "--out", "run", cwd=tmp_path, env={"LAST_ROUND": 3}, status=1)
    sitefold("train", "job", "--out", "run", "--resume", cwd=tmp_path)
    sitefold("train", "job", "--out", "unbroken", cwd=tmp_path)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")
    stored = result(tmp_path / "run")
    assert (stored["final"]["samples"], stored["sites"]["local"]["engine"]) == (5, "fsdp")
