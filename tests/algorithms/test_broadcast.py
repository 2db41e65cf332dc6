"""`federation.broadcast_compression`: every site holds the server's bits, whatever it missed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commands import assert_same_bits, result, weights
from in_memory import federate
from job_folders import NORMED_MODEL, write_job
from sitefold.algorithms.update_steps import DOWN, Chain
from sitefold.config.schema import FederationSettings
from sitefold.errors import StateError
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import overall
from sitefold.runs.checkpoints import load_tensors
from sitefold.server.federation import Broadcast, GlobalModel
from sitefold.tensors import tensor_roles

BOTH = {"federation.compression": "topk", "federation.broadcast_compression": "topk", "federation.rounds": 4}
LAYOUT = tensor_roles(torch.nn.Linear(9, 7))


@given(st.sampled_from(["int8", "topk"]), st.floats(0.01, 1, exclude_max=True), st.integers(0, 99))
def test_nothing_is_lost_and_a_site_follows_to_the_bit(kind, fraction, seed):
    federation = FederationSettings(broadcast_compression=kind, broadcast_fraction=fraction)
    broadcast, draw = Broadcast(federation), torch.Generator().manual_seed(seed)
    held = total = {"weight": torch.zeros(7, 9), "bias": torch.zeros(7)}
    model = GlobalModel.of(LAYOUT, held)
    for _ in range(4):
        change = {key: torch.randn(one.shape, generator=draw) for key, one in total.items()}
        total = {key: one + change[key] for key, one in total.items()}
        model = broadcast.advance(model, GlobalModel.of(LAYOUT, {key: held[key] + change[key] for key in held}))
        for _ in ("once", "and sent again"):
            held = Chain(DOWN, federation, LAYOUT.parameters).decode(broadcast.change, held)
            torch.testing.assert_close(held, model.weights, rtol=0, atol=0)
        torch.testing.assert_close({key: held[key] + broadcast.unsent[key] for key in held}, total, rtol=0, atol=1e-5)


def test_a_model_with_another_hash_is_refused():
    federation = FederationSettings(broadcast_compression="int8")
    broadcast, chain = Broadcast(federation), Chain(DOWN, federation, LAYOUT.parameters)
    zeros, ones = (
        GlobalModel.of(LAYOUT, {"weight": torch.full((7, 9), v), "bias": torch.zeros(7)}) for v in (0.0, 1.0)
    )
    broadcast.advance(zeros, ones)
    with pytest.raises(StateError, match="has lost the last"):
        chain.decode(broadcast.change, {})
    with pytest.raises(StateError, match="another hash"):
        chain.decode(broadcast.whole(zeros) | {"bias": torch.ones(7)}, {})


@pytest.mark.parametrize("more", [{}, {"model.freeze": ["0"], "federation.compare_alone": True}])
def test_a_site_that_missed_a_round_catches_up_and_the_score_is_the_saved_models(tmp_path, more):
    job = write_job(tmp_path / "job", {"model.name": "normed_down:build"}, code={"normed_down.py": NORMED_MODEL})
    got_a_step = {}

    def note(site, task, reply):
        if task.kind == "train":
            got_a_step.setdefault(site, []).append(".mask" in reply.received)

    def away(site, task):
        return (site, task.kind, task.round) == ("site-2", "train", 2)

    run = federate(tmp_path / "run", BOTH | more | {"federation.min_sites": 1}, job, tamper=note, absent=away)
    assert got_a_step == {"site-1": [False, True, True, True], "site-2": [False, False, True]}
    assert overall(TrainedModel(run, False, {}).scores())["loss"] == pytest.approx(
        result(run)["final"]["loss"], abs=1e-6
    )
    for site in got_a_step if not more else ():
        held = load_tensors(run / "sites" / site / "state/global.safetensors")[0]
        torch.testing.assert_close(held, weights(run), rtol=0, atol=0)


def test_a_resumed_run_has_the_same_bits(tmp_path):
    def stop(site, task, reply):
        if task.round == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        federate(tmp_path / "broken", BOTH, tamper=stop)
    assert_same_bits(federate(tmp_path / "broken", BOTH, resume=True), federate(tmp_path / "whole", BOTH))
