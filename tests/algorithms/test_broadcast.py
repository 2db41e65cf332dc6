"""`federation.broadcast_compression`: every site holds the server's bits, whatever it missed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commands import assert_same_bits, result, weights
from in_memory import QUICK, OneTask, federate, open_site
from job_folders import NORMED_MODEL, write_job
from sitefold.algorithms.update_steps import DOWN, UP, Chain
from sitefold.config.job import open_job
from sitefold.config.schema import FederationSettings
from sitefold.errors import StateError
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import overall
from sitefold.rank import train_all_rounds
from sitefold.runs.checkpoints import load_tensors
from sitefold.runs.folder import RunFolder
from sitefold.server.broadcast import Broadcast
from sitefold.tensors import model_hash

BOTH = {"federation.compression": "topk", "federation.broadcast_compression": "topk", "federation.rounds": 4}
SPARSE = {"federation.compression": "sparse", "federation.rounds": 4}
KEYS = ["weight", "bias"]


def filled(value):
    return {"weight": torch.full((70, 9), value), "bias": torch.zeros(7)}


def sent(broadcast, model):
    return broadcast.outgoing(model, KEYS, ["site"])["site"]


@pytest.mark.parametrize("kind", ["int8", "topk", "sparse"])
@pytest.mark.parametrize(
    ("dtype", "device"), [(torch.float64, "cpu"), (torch.bfloat16, "cpu"), (torch.float32, "meta")]
)
def test_a_scripts_default_type_and_device_change_no_bit(kind, dtype, device):
    torch.manual_seed(0)
    federation = FederationSettings(compression=kind, broadcast_compression=kind)
    change = torch.randn(64, 2) @ torch.randn(2, 96) + torch.randn(64, 96) ** 3
    held = {"weight": torch.randn(64, 96).double(), "bias": torch.zeros(7), "buffer": torch.zeros(3)}
    wanted = held | {"weight": held["weight"] + change, "buffer": torch.ones(3)}
    up, down = Chain(UP, federation, KEYS), Chain(DOWN, federation, KEYS)
    increment, update = down.encode_change(held, wanted), up.encode(wanted)[0]
    arrived = model_hash(up.decode(update, held))
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            found = [down.decode(increment.wire, held), up.encode(wanted)[0], dict(up.decode(update, held))]
    finally:
        torch.set_default_dtype(torch.float32)
    assert list(map(model_hash, found)) == [model_hash(increment.weights), model_hash(update), arrived]


@given(
    st.sampled_from(["int8", "topk", "sparse"]),
    st.floats(0.01, 1, exclude_max=True),
    st.integers(0, 99),
    st.lists(st.sampled_from(["answers", "is away", "its answer is lost"]), min_size=4, max_size=4),
)
def test_nothing_is_lost_and_a_site_follows_to_the_bit(kind, fraction, seed, fates):
    federation = FederationSettings(
        broadcast_compression=kind, broadcast_fraction=fraction, sparse_broadcast_bits=fraction
    )
    broadcast, draw = Broadcast(federation), torch.Generator().manual_seed(seed)
    total = filled(0.0)
    held = model = total | {"mask": torch.tensor([-torch.inf, torch.nan]), "seen": torch.tensor(False)}
    broadcast.note(model, ["site"])
    for fate in fates:
        change = {key: torch.randn(one.shape, generator=draw) for key, one in total.items()}
        total = {key: one + change[key] for key, one in total.items()}
        buffers = {"mask": model["mask"].flip(0), "seen": ~model["seen"]}
        model = broadcast.advance(model, {key: model[key] + change[key] for key in KEYS} | buffers, KEYS)
        assert model_hash({key: model[key] for key in buffers}) == model_hash(buffers)
        torch.testing.assert_close({key: model[key] + broadcast.unsent[key] for key in KEYS}, total, rtol=0, atol=1e-5)
        for _ in () if fate == "is away" else ("once", "and sent again"):
            held = Chain(DOWN, federation, KEYS).decode(sent(broadcast, model), held)
            assert model_hash(held) == model_hash(model)
            broadcast.note(model, ["site"] if fate == "answers" else [])


def test_a_site_gets_the_whole_model_once_that_is_shorter_than_what_it_missed():
    broadcast, model, is_whole = Broadcast(FederationSettings(broadcast_compression="int8")), filled(0.0), []
    broadcast.note(model, ["site"])
    for value in (1.0, 2.0, 3.0, 4.0):
        model = broadcast.advance(model, filled(value), KEYS)
        is_whole.append("weight" in sent(broadcast, model))
    assert is_whole == [False, False, False, True]  # each change is just over a quarter of the model


@pytest.mark.parametrize("kind", ["int8", "sparse"])
def test_a_model_with_another_hash_is_refused(kind):
    federation, zeros = FederationSettings(broadcast_compression=kind), filled(0.0)
    broadcast, chain = Broadcast(federation), Chain(DOWN, federation, KEYS)
    whole = sent(broadcast, zeros)
    broadcast.note(zeros, ["site"])
    change = sent(broadcast, broadcast.advance(zeros, filled(1.0), KEYS))
    with pytest.raises(StateError, match="has lost the last"):
        chain.decode(change, {})
    with pytest.raises(StateError, match="another hash"):
        chain.decode(whole | {"bias": torch.ones(7)}, {})
    for key in change:
        with pytest.raises(StateError, match="cannot be read"):
            chain.decode(change | {key: change[key][..., :-1]}, zeros)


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
    assert got_a_step == {"site-1": [False, True, True, True], "site-2": [False, True, True]}
    assert overall(TrainedModel(run, False, {}).scores())["loss"] == pytest.approx(
        result(run)["final"]["loss"], abs=1e-6
    )
    for site in got_a_step if not more else ():
        held = load_tensors(run / "sites" / site / "state/global.safetensors")[0]
        torch.testing.assert_close(held, weights(run), rtol=0, atol=0)


def test_sparse_never_sends_the_whole_model_but_to_a_site_that_has_lost_it(tmp_path):
    job = write_job(tmp_path / "job", {"model.name": "normed_down:build"}, code={"normed_down.py": NORMED_MODEL})
    settings, whole = SPARSE | {"federation.min_sites": 1}, []

    def note(site, task, reply):
        if any(not key.startswith(".") for key in reply.received):
            whole.append((site, task.round))
        if (site, task.kind, task.round) == ("site-1", "train", 4):
            raise KeyboardInterrupt

    def away(site, task):
        return (site, task.kind, task.round) == ("site-2", "train", 2)

    with pytest.raises(KeyboardInterrupt):
        federate(tmp_path / "run", settings, job, tamper=note, absent=away)
    assert whole == []
    (tmp_path / "run/sites/site-2/state/global.safetensors").unlink()
    got = {}
    run = federate(tmp_path / "run", settings, job, True, lambda s, t, reply: got.update({(s, t.kind): reply.received}))
    assert got["site-1", "train"] == [".hashes"]
    assert set(got["site-2", "train"]) == {".hashes", *weights(run)}
    assert set(got["site-2", "evaluate"]) == {".hashes", ".sparse", ".buffers"}
    assert_same_bits(run, federate(tmp_path / "unbroken", settings, job, absent=away))


def test_a_site_that_reports_a_lost_copy_gets_the_whole_model():
    broadcast, model = Broadcast(FederationSettings(compression="sparse")), filled(0.0)
    broadcast.note(model, ["site"])
    broadcast.note(model, [], lost_by=["site"])
    assert "weight" in sent(broadcast, broadcast.advance(model, filled(1.0), KEYS))


def test_a_site_never_says_whether_weights_that_it_trained_have_some_hash(tmp_path):
    job = open_job("digits_ddp", QUICK | SPARSE)
    site, offers = open_site(job, "site-1", RunFolder(tmp_path / "own"), {}), {}
    federate(tmp_path / "run", SPARSE | {"federation.rounds": 1}, tamper=lambda s, t, _: offers.setdefault(t.kind, t))

    def answer(task, tensors):
        site.link = OneTask(task, tensors)
        train_all_rounds(site)
        return site.link.fields

    assert answer(offers["offer"], {})["holds"]
    first = load_tensors(RunFolder(tmp_path / "run").start)[0]
    answer(offers["train"], Chain(DOWN, job.settings.federation, list(first)).encode(first)[0])
    trained = model_hash(site.learner.engine.read(list(first)))
    assert not answer(offers["offer"].model_copy(update={"sha256": trained}), {})["holds"]


def test_a_resumed_run_has_the_same_bits(tmp_path):
    def stop(site, task, reply):
        if task.round == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        federate(tmp_path / "broken", BOTH, tamper=stop)
    assert_same_bits(federate(tmp_path / "broken", BOTH, resume=True), federate(tmp_path / "whole", BOTH))
