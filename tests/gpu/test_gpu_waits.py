"""On the stand-in GPU: a training step never waits for the device, and what a run saves can predict there."""

import pytest
import torch
from test_tasks import CASES

from commands import result
from in_memory import federate
from job_folders import write_job, write_own_job
from mask_folders import segment_settings, with_void, write_site
from sitefold.training.private_trainer import PrivateTrainer
from sitefold.training.trainer import Trainer

ONE_ROUND = {"train.device": "cuda", "federation.sites": 1, "federation.rounds": 1, "train.steps": 3}
PRIVATE = {"privacy.epsilon": 3.0, "train.batch_size": 8}
VALUES = """
def load(path, train):
    x = noise(train, 24, 8)
    return TensorDataset(x, x.sum(1))
"""
OWN = {
    "classify": ("", {"model.class_weights": "balanced"}),
    "regress": (VALUES, {"model.task": "regress"}),
    "multilabel": CASES["multilabel, balanced"],
    "survival": CASES["survival"],
    "own loss": CASES["survival, own loss"],
}


def job_for(task, folder):
    if task == "images":
        return write_job(folder / "job", {"data.augment": True, "data.limit": 60, "train.clip": 1.0})
    if task == "segment":
        return write_job(folder / "job", segment_settings(write_site(folder / "site", form=with_void, classes=3)))
    if task in OWN:
        return write_own_job(folder / "job", *OWN[task])[0]
    from hf_support import CLASSES, LORA, PAIRS, text_job

    return text_job(folder, "llama", PAIRS | LORA) if task == "generate" else text_job(folder, "bert", CLASSES)


@pytest.fixture
def waits(stand_in, monkeypatch):
    """For each step that a trainer takes, loading its batch included: where the host waited."""
    steps = []

    def watched(run_steps):
        def run(*arguments):
            stand_in.waits.clear()
            for step in run_steps(*arguments):
                steps.append(list(stand_in.waits))
                yield step
                stand_in.waits.clear()

        return run

    for trainer in (Trainer, PrivateTrainer):
        monkeypatch.setattr(trainer, "_run_steps", watched(trainer._run_steps))
    return steps


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("task", [*OWN, "images", "segment", "generate", "texts"])
def test_a_step_never_waits(tmp_path, waits, task, accumulation):
    federate(tmp_path / "run", ONE_ROUND | {"train.accumulation": accumulation}, job_for(task, tmp_path))
    assert waits == [[], [], []]


@pytest.mark.parametrize("task", ["images", "generate"])
def test_a_private_step_never_waits(tmp_path, waits, task):
    settings = ONE_ROUND | PRIVATE | ({"train.clip": None, "data.limit": None} if task == "images" else {})
    run = federate(tmp_path / "run", settings, job_for(task, tmp_path))
    assert waits == [[], [], []]
