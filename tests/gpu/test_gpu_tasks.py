"""Each task, and `model.local`, on a GPU against the same federation on the CPU."""

import pytest
import torch
from test_gpu_runs import placements, sitefold

from commands import result, weights
from in_memory import QUICK, federate
from job_folders import write_job, write_own_job
from mask_folders import segment_settings, with_void, write_site
from personal_support import SITES, own, scanners
from task_cases import CASES, WHOLE_BATCH

pytestmark = pytest.mark.gpu

HIDDEN_LAYER = """
def build(n):
    return nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, n))
"""


def job_for(task, folder):
    if task != "segment":
        return write_own_job(folder / "job", *CASES[task])[0]
    settings = segment_settings(write_site(folder / "site", form=with_void, classes=3))
    return write_job(folder / "job", settings | {"model.class_weights": "balanced", "data.augment": True})


@pytest.mark.parametrize(
    ("task", "metric", "precision"),
    [
        ("segment", "dice", "fp32"),
        ("survival", "c_index", "fp32"),
        ("multilabel, balanced", "auc", "bf16"),
        pytest.param("segment", "dice", "bf16", marks=pytest.mark.lengthy),
        pytest.param("survival", "c_index", "bf16", marks=pytest.mark.lengthy),
        pytest.param("multilabel, balanced", "auc", "fp32", marks=pytest.mark.lengthy),
    ],
)
def test_a_task_trains_and_scores_as_on_the_cpu(tmp_path, gpu_or_stand_in, device, task, metric, precision):
    job, settings = job_for(task, tmp_path), {"federation.rounds": 1, "train.accumulation": 2, "train.lr": 0.02}
    reference = federate(tmp_path / "reference", settings, job)
    run = federate(tmp_path / "run", settings | {"train.device": device, "train.precision": precision}, job)
    # In the U-Net, a difference in the last bit can switch a ReLU's gradient on or off.
    tolerance = 0.05 if precision == "bf16" else 1e-3 if task == "segment" else 1e-5
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=tolerance)
    found, expected = result(run)["final"], result(reference)["final"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=10 * tolerance)
    assert found[metric] == pytest.approx(expected[metric], abs=0.1 if precision == "bf16" else 0.02)


@pytest.mark.slow
def test_sites_keep_their_own_tensors_over_a_resume(tmp_path, gpu_or_stand_in, device):
    job, _ = scanners(tmp_path)
    reference = federate(tmp_path / "reference", job=job)
    federate(tmp_path / "run", {"train.device": device, "federation.rounds": 2}, job)
    run = federate(tmp_path / "run", {"train.device": device}, job, resume=True)
    for site in SITES:
        torch.testing.assert_close(own(run, site), own(reference, site), rtol=0, atol=1e-5)


def test_two_zero_ranks_share_a_risk_set_and_keep_a_local_tensor(tmp_path, device):
    code, task = CASES["survival"]
    job, _ = write_own_job(tmp_path / "job", code + HIDDEN_LAYER, QUICK | WHOLE_BATCH | task | {"model.local": ["0"]})
    ranks = {"train.device": device, "train.ranks": 2, "train.engine": "deepspeed", "deepspeed.zero_stage": 3}
    sitefold("run", job, "--out", "run", cwd=tmp_path, settings=ranks)
    assert {kind for kind, _ in placements(tmp_path / "run", "site-1")} == {device}
    reference = federate(tmp_path / "reference", WHOLE_BATCH, job)
    torch.testing.assert_close(own(tmp_path / "run", "site-1"), own(reference, "site-1"), rtol=0, atol=1e-5)
