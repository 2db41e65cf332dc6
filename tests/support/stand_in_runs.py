"""Runs on the stand-in GPU, with the waits of each step. As a program, it makes those that need a process group."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from in_memory import federate
from sitefold.training.trainer import Trainer
from stand_in_gpu import CUDA, StandInGpu

ONE_ROUND = {"train.device": "cuda", "federation.sites": 1, "federation.rounds": 1, "train.steps": 3}


@contextmanager
def _watching(gpu, trainer):
    steps, run_steps = [], trainer._run_steps

    def watched(*arguments):
        for step in run_steps(*arguments):
            steps.append(list(gpu.waits))
            yield step
            gpu.waits.clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "_run_steps", watched)
        yield steps


def waits_in_steps(gpu, run, settings, job):
    """Where the host waited in the steps of a run, or in loading their batches. The first step uploads the data."""
    trainer = Trainer
    if "privacy.epsilon" in settings:
        from sitefold.training.private_trainer import PrivateTrainer as trainer
    with _watching(gpu, trainer) as steps:
        federate(run, ONE_ROUND | settings, job)
    _, second, third = steps
    return second + third


def _give_deepspeed_the_stand_in():
    """Its own accelerator for CUDA needs streams, events and a compiler."""
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class Accelerator(CPU_Accelerator):
        def device_name(self, device_index=None):
            return "cuda" if device_index is None else str(CUDA)

        def current_device_name(self):
            return str(CUDA)

        def current_device(self):
            return 0

        def on_accelerator(self, tensor):
            return tensor.is_cuda

        def synchronize(self, device_index=None):
            torch.cuda.synchronize()

    set_accelerator(Accelerator())


def main(folder):
    """In a process of its own, since ZeRO-3 replaces functions of torch's for good."""
    _give_deepspeed_the_stand_in()
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=0, world_size=1)
    waits = {}
    for name, (settings, job) in json.loads((folder / "plan.json").read_text()).items():
        with StandInGpu() as gpu:
            waits[name] = waits_in_steps(gpu, folder / name, settings, job)
    (folder / "waits.json").write_text(json.dumps(waits))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
