"""`model.local`: tensors that stay at each site, and the whole model that each site ends with."""

import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from commands import Command, events, in_process, metrics, result, weights
from in_memory import STATEFUL, federate, stop_in
from job_folders import write_job
from personal_support import SITES, own, scanners
from sitefold.config.job import open_job
from sitefold.data.splits import set_validation_aside
from sitefold.errors import InputError, RunError, StateError
from sitefold.inference.saved_model import TrainedModel
from sitefold.runs.checkpoints import load_notes, load_tensors, save_tensors
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import fork_beside, plan_fork

OWN = {
    "head.bias",
    *(f"norm.{key}" for key in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")),
}


def assert_same_own_bits(first, second):
    for site in result(first)["sites"]:
        for name in ("model", "best"):
            torch.testing.assert_close(own(first, site, name), own(second, site, name), rtol=0, atol=0)


def command(capsys, *words):
    in_process(*words)
    return capsys.readouterr().out


def plain_fedbn(
    mine, start, rounds, mu=0.0, scaffold=False, steps=4, lr=0.1, joins=lambda site, number: True, validates=False
):
    """Each site's model after each round. As in Li et al. (2021), only the other tensors are averaged."""
    models = {site: mine.build(3) for site in SITES}
    for model in models.values():
        model.load_state_dict(start)
    shared = {key: tensor for key, tensor in start.items() if key not in OWN}
    controls, history = {site: {key: 0 * tensor for key, tensor in shared.items()} for site in SITES}, []

    data = {site: mine.load(str(count), True).tensors for site, count in SITES.items()}
    for site, (x, y) in data.items() if validates else ():
        rows = set_validation_aside(np.arange(len(y)), y.numpy(), None, seed=0)[0]
        data[site] = x[rows], y[rows]

    def mean(values):
        total = sum(len(data[site][1]) for site in values)
        return {key: sum(len(data[site][1]) * values[site][key] for site in values) / total for key in shared}

    for number in range(1, rounds + 1):
        control, trained = mean(controls), {}
        for site in (site for site in SITES if joins(site, number)):
            model, (x, y) = models[site], data[site]
            for _ in range(steps):
                model.zero_grad()
                cross_entropy(model(x), y).backward()
                for key, parameter in model.named_parameters():
                    if key in shared:
                        parameter.grad += mu * (parameter.data - shared[key]) + control[key] - controls[site][key]
                    parameter.data -= lr * parameter.grad
            trained[site] = copy.deepcopy(model.state_dict())
            for key in shared if scaffold else ():
                controls[site][key] += (shared[key] - trained[site][key]) / (steps * lr) - control[key]
        shared = mean(trained)
        for model in models.values():
            model.load_state_dict(shared, strict=False)
        history.append({site: copy.deepcopy(model.state_dict()) for site, model in models.items()})
    return history


def assert_matches(run, history):
    for name, number in (("model", len(history)), ("best", result(run)["best"]["round"])):
        for site in SITES:
            torch.testing.assert_close(own(run, site, name), history[number - 1][site], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("federation", "plain"),
    [
        ({}, {}),
        ({"federation.strategy": "fedprox", "federation.mu": 2.0}, {"mu": 2.0}),
        ({"federation.strategy": "scaffold"}, {"scaffold": True}),
    ],
    ids=["fedavg", "fedprox", "scaffold"],
)
def test_it_is_fedbn(tmp_path, federation, plain):
    job, mine = scanners(tmp_path, federation)
    run = federate(tmp_path / "run", job=job)
    assert_matches(run, plain_fedbn(mine, weights(run, "checkpoints/start"), 3, **plain))
    assert (own(run, "site-1")["norm.running_var"] - own(run, "site-2")["norm.running_var"]).abs().max() > 0.1


FATES = st.lists(st.sampled_from([None, *((site, fate) for site in SITES for fate in ("away", "lost"))]), min_size=5)


@settings(max_examples=5, phases=[Phase.generate])
@given(FATES, st.integers(1, 5))
def test_a_missed_round_a_lost_update_and_a_kill_leave_no_trace(fates, killed_in):
    def lose(site, task, reply):
        if task.kind == "train" and fates[task.round - 1] == (site, "lost"):
            reply.fields["training"]["samples"] = 0

    def away(site, task):
        return task.kind == "train" and fates[task.round - 1] == (site, "away")

    def kill(site, task, reply):
        lose(site, task, reply)
        if task.round == killed_in:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as name:
        # At this rate the model soon fits its few samples too well, so an early round is the best.
        job, mine = scanners(Path(name), {"federation.min_sites": 1, "train.lr": 0.5})
        with pytest.raises(KeyboardInterrupt):
            federate(run := Path(name, "run"), five := {"federation.rounds": 5}, job, tamper=kill, absent=away)
        federate(run, five, job, tamper=lose, absent=away, resume=True)
        start = weights(run, "checkpoints/start")
        assert_matches(run, plain_fedbn(mine, start, 5, lr=0.5, joins=lambda s, n: s not in (fates[n - 1] or ())))


QUICK_CASES = ("cosine and kept momentum", "scaffold", "topk")  # an optimizer's, an algorithm's and a step's state


@pytest.mark.parametrize(
    "case", [case if case in QUICK_CASES else pytest.param(case, marks=pytest.mark.lengthy) for case in STATEFUL]
)
def test_they_never_go_up_and_a_resumed_run_has_the_same_bits(tmp_path, case):
    job, _ = scanners(tmp_path, {key: value for key, value in STATEFUL[case].items() if "sites" not in key})
    sent, sizes = set(), set()

    def tap(site, task, reply):
        sent.update(key.rpartition("/")[2] for key in reply.tensors)
        sizes.update([reply.tensors[".values"].count_nonzero().item()] if ".values" in reply.tensors else [])
        assert task.round <= 1 or not OWN & set(reply.received)

    run = federate(tmp_path / "run", job=job, tamper=tap)
    assert sent and not sent & OWN
    assert max(sizes, default=0) <= 8 * 6 + 6 + 6 * 3  # nor inside the packed vector
    for name in ("model", "best", "checkpoints/round-000003"):
        assert not {key.rpartition("/")[2] for key in weights(run, name)} & OWN
    with pytest.raises(KeyboardInterrupt):
        federate(tmp_path / "broken", job=job, tamper=stop_in(3))
    assert_same_own_bits(federate(tmp_path / "broken", job=job, resume=True), run)


SIX = {"federation.rounds": 6}
BEST_EARLY = SIX | {"model.loss": "MINE:loss", "model.best_by": "loss"}
WORSE_AND_WORSE = """
def loss(outputs, labels):
    return F.cross_entropy(outputs, labels) if outputs.requires_grad else outputs.square().mean()  # they grow
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    job, mine = scanners(folder, BEST_EARLY, WORSE_AND_WORSE)
    run = federate(folder / "run", SIX, job)
    assert result(run)["best"]["round"] == 1
    return run, job, mine


def test_each_score_is_that_of_a_sites_saved_model(finished, capsys):
    run, _, mine = finished
    assert_matches(run, plain_fedbn(mine, weights(run, "checkpoints/start"), 6, validates=True))
    stored = result(run)
    for site, facts in stored["sites"].items():
        assert (facts["model"], facts["saved"]) == ("own", ["model.safetensors", "best.safetensors"])
        for best, score in ((False, facts["score"]), (True, metrics(run)[0]["sites"][site]["global"])):
            for model in (TrainedModel(run, best, {}, site), TrainedModel(run / "sites" / site, best, {})):
                assert model.scores()[site].figures()["loss"] == pytest.approx(score["loss"], abs=1e-6)
        kept = sorted(path.stem for path in (run / "sites" / site / "state").glob("own-*"))
        assert kept == ["own-first", *(f"own-round-00000{number}" for number in (1, 4, 5, 6))]
    lines = command(capsys, "evaluate", run).splitlines()
    assert lines[0].startswith("site-1") and "own model" in lines[-1] and f"{stored['final']['loss']:.4f}" in lines[-1]
    assert any("own model" in note["text"] for note in events(run, "note"))


def test_a_sites_folder_needs_nothing_else(finished, tmp_path):
    run = finished[0]
    shutil.copytree(run / "sites/site-2", tmp_path / "site", ignore=shutil.ignore_patterns("state"))
    output = Command("sitefold", "evaluate", "site/model.safetensors", cwd=tmp_path).finish()
    assert "site-2" in output and f"{result(run)['sites']['site-2']['score']['loss']:.4f}" in output
    assert not (run / "sites/site-2/model.safetensors").stat().st_mode & 0o077


def test_the_servers_file_is_never_taken_for_a_whole_model(finished, tmp_path, capsys):
    run, job, _ = finished
    for words, cause in [
        (["predict", run, "x.png"], "--site: site-1, site-2"),
        (["evaluate", run, "--set", f"data.path={job.parent / '24'}"], "--site: site-1, site-2"),
        (["evaluate", run / "model.safetensors"], "not a site's own model"),
        (["evaluate", run, "--site", "site-3"], "sites are site-1, site-2"),
        (["evaluate", run / "sites/site-1", "--site", "site-2"], "model of site-1"),
    ]:
        with pytest.raises(InputError, match=cause):
            command(capsys, *words)
    with pytest.raises(InputError, match=r"lacks norm\.weight"):
        federate(tmp_path / "next", {"model.checkpoint": str(run / "model.safetensors")}, job)
    shutil.copytree(run, tmp_path / "at-the-lead", ignore=shutil.ignore_patterns("sites"))
    with pytest.raises(InputError, match="It is at that site"):
        command(capsys, "evaluate", tmp_path / "at-the-lead", "--site", "site-1")
    tensors, notes = load_tensors(run / "sites/site-1/model.safetensors")
    save_tensors(tmp_path / "newer.safetensors", tensors, notes | {"format": 4})
    with pytest.raises(InputError, match="Upgrade Sitefold"):
        command(capsys, "evaluate", tmp_path / "newer.safetensors")


def test_a_site_that_is_away_at_the_end_gets_its_model_on_a_resume(finished, tmp_path):
    run, job, _ = finished
    late, lenient = federate(tmp_path / "run", {"federation.rounds": 2}, job), SIX | {"federation.min_sites": 1}
    federate(late, lenient, job, resume=True, absent=lambda site, task: (site, task.kind) == ("site-1", "hand_over"))
    assert "site-1 has not saved" in result(late)["warnings"][0] and not result(late)["sites"]["site-1"]["saved"]
    with pytest.raises(InputError, match="--resume"):  # its file is that of round 2
        TrainedModel(late, False, {}, "site-1")
    assert_same_own_bits(federate(late, SIX, job, resume=True), run)
    assert not result(late)["warnings"]


def test_going_back_to_an_earlier_round(finished):
    run, job, _ = finished
    source = RunFolder(run)
    fork = fork_beside(source, plan_fork(source, open_job(job), 5)).path
    assert_same_own_bits(federate(fork, SIX, job, resume=True), run)
    assert load_notes(fork / "sites/site-1/model.safetensors")["site"]["run"] == result(fork)["id"]


@pytest.mark.parametrize("number", [6, 1], ids=["the last round's", "the best round's"])
def test_a_site_that_has_lost_them_is_told(finished, tmp_path, number):
    run = shutil.copytree(finished[0], tmp_path / "run")
    (run / f"sites/site-2/state/own-round-00000{number}.safetensors").unlink()
    with pytest.raises(StateError, match=r"own-round.*restore it, or start a new run"):
        federate(run, {"federation.rounds": 7}, finished[1], resume=True)


def test_a_round_goes_on_from_its_middle(tmp_path):
    code = """
import itertools
steps = itertools.count(1)
def loss(outputs, labels):
    if outputs.requires_grad and next(steps) == LAST:
        raise KeyboardInterrupt
    return F.cross_entropy(outputs, labels)
"""
    job, mine = scanners(tmp_path, {"model.loss": "MINE:loss", "train.checkpoint_every": 3}, code + "LAST = 20")
    with pytest.raises(KeyboardInterrupt):
        federate(run := tmp_path / "run", job=job)
    assert load_notes(run / "sites/site-1/state/steps.safetensors")["position"][0] == 9
    assert_matches(federate(run, job=job, resume=True), plain_fedbn(mine, weights(run, "checkpoints/start"), 3))


def test_a_model_trained_alone_is_scored_at_its_own_site_alone(tmp_path):
    job, mine = scanners(tmp_path, {"federation.compare_alone": True})
    sent = set()
    run = federate(tmp_path / "run", job=job, tamper=lambda site, task, reply: sent.update(reply.tensors))
    assert not sent & OWN
    start, table = weights(run, "checkpoints/start"), result(run)["comparison"]
    assert_matches(run, plain_fedbn(mine, start, 3))
    for site, count in SITES.items():
        model, (x, y) = mine.build(3).eval(), mine.load(str(count), False).tensors
        model.load_state_dict(plain_fedbn(mine, start, 3, joins=lambda name, _, site=site: name == site)[-1][site])
        assert list(table[site]) == [site]
        assert table[site][site]["loss"] == pytest.approx(cross_entropy(model(x), y).item(), abs=1e-5)


TIED = """
def drift(layer, *_):
    layer.bias.data += 0.01 * layer.training

def build(n):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, n))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model[0].register_forward_hook(drift)
    return model
"""


def test_a_tied_tensor_stays_by_any_of_its_names_and_a_frozen_one_even_if_it_moves(tmp_path):
    job, _ = scanners(tmp_path, {"model.local": ["1.weight", "0.bias"]}, TIED)
    sent = set()
    run = federate(tmp_path / "run", job=job, tamper=lambda site, task, reply: sent.update(reply.tensors))
    assert sent == set(weights(run)) == {"1.bias", "2.weight", "2.bias"}
    first, second = (own(run, site) for site in SITES)
    assert torch.equal(first["0.weight"], first["1.weight"]) and not torch.equal(first["0.weight"], second["0.weight"])
    torch.testing.assert_close(first["0.bias"], weights(run, "checkpoints/start")["0.bias"] + 0.12)


def test_a_round_that_ruins_only_them_is_dropped(tmp_path):
    code = """
plain = build
def overflow(norm, *_):
    norm.running_var.data *= 1e30 if norm.training else 1

def build(n):
    model = plain(n)
    model.norm.register_forward_hook(overflow)
    return model
"""
    with pytest.raises(RunError, match=r"diverged: norm\.running_var"):
        federate(tmp_path / "run", job=scanners(tmp_path, code=code)[0])


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["norm", "haed"], r"'haed' matches no tensor. Did you mean 'head'.*The model has stem, stem\.weight"),
        (["*"], "no trainable parameter to share. Name fewer"),
    ],
)
def test_patterns_that_match_nothing_or_everything_are_refused(tmp_path, capsys, patterns, cause):
    job, _ = scanners(tmp_path, {"model.local": patterns})
    for start in (lambda: federate(tmp_path / "run", job=job), lambda: command(capsys, "check", job)):
        with pytest.raises(InputError, match=cause):
            start()


def test_a_sites_file_takes_a_raw_table(tmp_path, capsys):
    for site, flip in (("site-1", 0), ("site-2", 1)):
        rows = [f"{n % 50 + 20},{'ab'[n % 2]},{('ill', 'well')[(n % 5 > 0) ^ flip]}" for n in range(200)]
        (tmp_path / f"{site}.csv").write_text("\n".join(["age,ward,state", *rows]))
    table = {"data.name": "table", "data.target": "state", "model.name": "linear", "model.local": ["*bias"]}
    table |= {"data.group": False} | {f"sites.{site}.data.path": str(tmp_path / f"{site}.csv") for site in SITES}
    run = federate(tmp_path / "run", {"train.lr": 0.2}, write_job(tmp_path / "job", table))
    (new := tmp_path / "new.csv").write_text("Ward,Age\na,44\n")
    shutil.copy(run / "sites/site-2/model.safetensors", alone := tmp_path / "ours.safetensors")
    assert command(capsys, "predict", run, new, "--site", "site-1").splitlines()[1].startswith("a,44,well,")
    second = command(capsys, "predict", run, new, "--site", "site-2")
    assert second.splitlines()[1].startswith("a,44,ill,") and command(capsys, "predict", alone, new) == second
    with pytest.raises(InputError, match="overwrite the data"):
        command(capsys, "predict", alone, new, "--out", tmp_path / "site-2.csv")
