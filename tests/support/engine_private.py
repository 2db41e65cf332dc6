"""DP-SGD on real ranks, for engine_ranks and for one process."""

from pathlib import Path

import pytest
import torch

from engine_pretrained import train_here

CODE = """
def build(n):
    layers = nn.Conv2d(1, 3, 2), nn.GroupNorm(1, 3), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 2, 4)), *layers, nn.Linear(9, WIDTH), nn.Tanh(), nn.Linear(WIDTH, n))
"""
PRIVATE = {"privacy.epsilon": 3.0, "privacy.clip": 1.5, "data.classes": ["0", "1", "2"], "train.momentum": 0.0}


def _run(ranks, folder, width, settings):
    from job_folders import write_own_job

    mine = None
    if ranks.first:
        common = PRIVATE | {"train.ranks": ranks.count, "federation.rounds": 1, "train.lr": 0.5}
        mine = write_own_job(folder / "job", CODE.replace("WIDTH", str(width)), common | settings)[1]
    ranks.gather(None)
    from sitefold.plugins import add_code_folder

    add_code_folder(folder / "job/app/custom")
    train_here(ranks, folder / "job", folder / "run", {})
    return mine


def steps_as_opacus_does(ranks, folder, settings):
    """With the noise set aside, and every sample drawn."""
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    from commands import weights
    from sitefold.training.private_trainer import PrivateTrainer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateTrainer, "_noise", lambda self, stream, shape: torch.zeros(shape))
        mine = _run(ranks, folder := Path(folder), 5, settings | {"train.batch_size": 24, "train.steps": 5})
    if ranks.first:
        model, (x, y) = mine.build(3), mine.load(None, True).tensors
        model[3].inplace = False
        model.load_state_dict(weights(folder / "run", "checkpoints/start"))
        optimizer = DPOptimizer(
            torch.optim.SGD(model.parameters(), 0.5), noise_multiplier=0, max_grad_norm=1.5, expected_batch_size=24
        )
        hooked = GradSampleModule(model)
        for _ in range(5):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(hooked(x), y).backward()
            norms = torch.cat([one.grad_sample.flatten(1) for one in model.parameters()], 1).norm(dim=1)
            optimizer.step()
        assert norms.min() < 1.5 < norms.max()  # some are clipped, and some are not
        torch.testing.assert_close(weights(folder / "run"), model.state_dict(), rtol=0, atol=1e-5)
    return True


def adds_noise_once(ranks, folder, settings):
    """What arrives at the server is noise alone, beside gradients that are clipped to almost nothing."""
    from commands import result, weights

    _run(ranks, folder := Path(folder), 1500, settings | {"train.batch_size": 6, "train.steps": 4})
    if ranks.first:
        start, end = weights(folder / "run", "checkpoints/start"), weights(folder / "run")
        moved = torch.cat([(end[key] - start[key]).flatten() for key in end])
        moved /= 0.5 * result(folder / "run")["sites"]["local"]["privacy"]["noise_multiplier"] * 1.5 * 4**0.5 / 6
        assert abs(moved.std() - 1) < 0.04  # 8 standard errors; noise on both ranks would give 1.41
        assert abs(moved.mean()) < 0.05
        assert abs((moved**4).mean() - 3) < 0.5
    return True
