"""The API for users' own scripts."""

import json
import math
import random
from collections import Counter, OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn

import sitefold as api
from commands import ROOT, Command, assert_same_bits, metrics, result, sitefold, weights
from job_folders import write_job
from script_support import run_script, script_job
from sitefold.config.job import open_job, read_private_file
from sitefold.engines.optimizers import ScriptOptimizers
from sitefold.errors import InputError, RunError, WrongBase
from sitefold.runs.checkpoints import load_tensors, save_tensors
from sitefold.runtime.ranks import Ranks
from sitefold.scripts.learner import KeptState, seed_secretly

START = """
import os, sys, json, torch, sitefold
from torch import nn
from torch.nn import functional as F

draw = torch.Generator().manual_seed(0)
x = torch.randn(40, 4, generator=draw)
y = (x[:, 0] + torch.randn(40, generator=draw) > 0).long()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def step(*optimizers):
    F.cross_entropy(model(x), y).backward()
    for one in optimizers:
        one.step()
        one.zero_grad()
"""


def looping(arguments="", before="", body="step(optimizer)"):
    loop = f"for this in session.rounds():\n    {body}\n    session.send(40)\n"
    return f"{START}{before}\nsession = sitefold.Session(model, optimizer, {arguments})\n{loop}"


def test_arguments_reach_the_script_as_they_are(tmp_path):
    words = ["--name", "a b; $(touch x) *", "", "'é\"", "--lr=-1"]
    code = looping(before="json.dump([sys.argv[1:], sitefold.site_name()], open('told', 'w'))")
    run_script(script_job(tmp_path / "job", code, {"train.args": words}), tmp_path / "run")
    assert json.loads((tmp_path / "told").read_text()) == [words, "local"]
    assert api.site_name() is None


def test_a_sites_own_file_sets_them_for_scripts_alone(tmp_path):
    (file := tmp_path / "sitefold.toml").write_text('[train]\nargs = ["mine"]')
    settings = open_job("script_ddp", {"train.args": ["job's"]}).site_settings("a", read_private_file(file))
    assert settings.train.args == ["mine"]
    assert open_job("digits_ddp").site_settings("a", read_private_file(file)).train.args == []


WITH_STATE = (
    START
    + """
first, second = torch.optim.AdamW(model[0].parameters(), 0.1), torch.optim.SGD(model[1:].parameters(), 0.1, 0.9)
state = {
    "cycle": torch.optim.lr_scheduler.OneCycleLR(first, 0.1, total_steps=20),
    "steps": torch.optim.lr_scheduler.MultiStepLR(second, [2, 5]),
    "plateau": torch.optim.lr_scheduler.ReduceLROnPlateau(second, "max", 0.5, patience=0),
    "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
    "order": torch.Generator().manual_seed(1),
}
session = sitefold.Session(model, [first, second], torch.utils.data.TensorDataset(x, y), state=state)
for _ in session.rounds():
    for rows in torch.randperm(40, generator=state["order"]).split(20):
        state["scaler"].scale(F.cross_entropy(model(x[rows]), y[rows])).backward()
        for name, one in (("cycle", first), ("steps", second)):
            state["scaler"].step(one)
            state[name].step()
        state["scaler"].update()
        model.zero_grad()
    state["plateau"].step(session.send(40)["loss"])
json.dump(state["scaler"].get_scale(), open("scale", "w"))
"""
)


@pytest.mark.parametrize("settings", [{}, {"train.keep_optimizer": True, "federation.compression": "topk"}])
def test_a_restarted_script_ends_with_the_same_bits(tmp_path, settings):
    job = script_job(tmp_path / "job", WITH_STATE.replace("model = nn", "torch.manual_seed(0)\nmodel = nn"), settings)
    whole = run_script(job, tmp_path / "whole", {"federation.rounds": 4})
    assert json.loads((tmp_path / "scale").read_text()) == 2**20
    assert_same_bits(run_script(job, tmp_path / "broken", {"federation.rounds": 4}, restarts=True), whole)


def plain_model(run):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Identity(), nn.Linear(8, 2))
    model.load_state_dict(weights(run, "checkpoints/start"))
    exec(START, script := {})
    return model, script["x"], script["y"]


CLOSURE = "optimizer.step(lambda: (optimizer.zero_grad(), F.cross_entropy(model(x), y).backward()))"
SCALED = "model.zero_grad(); amp.scale(F.cross_entropy(model(x), y)).backward(); amp.step(optimizer); amp.update()"


@pytest.mark.parametrize(("mu", "step"), [(0, "step(optimizer)"), (2, "step(optimizer)"), (2, CLOSURE), (2, SCALED)])
def test_a_kept_optimizer_and_fedprox_equal_a_plain_loop(tmp_path, mu, step):
    before = "model[2].p = 0; amp = torch.amp.GradScaler('cpu'); "
    before += "optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)"
    job = script_job(tmp_path / "job", looping(before=before, body=f"for _ in range(3): {step}"))
    prox = {"federation.strategy": "fedprox", "federation.mu": mu} if mu else {}
    run = run_script(job, tmp_path / "run", prox | {"train.keep_optimizer": True})
    model, x, y = plain_model(run)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(3):
        anchors = [parameter.detach().clone() for parameter in model.parameters()]
        for _ in range(3):
            optimizer.zero_grad()
            drift = sum((one - anchor).square().sum() for one, anchor in zip(model.parameters(), anchors, strict=True))
            (nn.functional.cross_entropy(model(x), y) + mu / 2 * drift).backward()
            optimizer.step()
    torch.testing.assert_close(weights(run), model.state_dict(), rtol=0, atol=1e-5)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=8,
)


@given(values)
def test_a_state_comes_back_as_it_was(tmp_path_factory, value):
    odd = [Counter({3: 1}), OrderedDict(b=1, a={2}), np.float32(0.1), torch.tensor([1.5], dtype=torch.bfloat16)]
    found, file = [], tmp_path_factory.getbasetemp() / "state.safetensors"
    holder = SimpleNamespace(state_dict=lambda: [value, odd], load_state_dict=found.append)
    kept = KeptState({"it": holder}, ScriptOptimizers(nn.Identity(), []), False, torch.device("cpu"))
    save_tensors(file, kept.take())
    kept.restore(load_tensors(file)[0])
    assert repr(found) == repr([[value, odd]])


OWN_SCORE = """
def score(model):
    pooled = sitefold.Metrics("classify")
    for rows in torch.arange(40).split(16):
        pooled.update(model(x[rows]), y[rows])
    return {"samples": 40, "pooled": pooled, "size": model[0].weight.norm(), "draw": torch.rand(())}
"""


def test_a_scripts_own_figures_are_reported_and_its_validation_chooses_the_best_model(tmp_path):
    sized = "lambda model: {'samples': 7, 'size': %d * model[0].weight.norm()}"
    code = looping(f"evaluate={sized % 1}, validation={sized % -1}")
    run = run_script(script_job(tmp_path / "job", code, {"model.best_by": "min:size"}), tmp_path / "run")
    sizes, stored = [line["global"]["size"] for line in metrics(run)], result(run)
    assert stored["final"] == {
        "size": pytest.approx(weights(run)["0.weight"].norm().item()),
        "samples": 7,
        "sites": ["local"],
    }
    assert (stored["best"]["size"], stored["best_by"]) == (max(sizes), "min:size")
    assert "Global model: size" in (run / "report.html").read_text()


def test_a_dataset_for_validation_is_scored_as_the_test_data_is(tmp_path):
    parts = "test, valid = (torch.utils.data.TensorDataset(x[rows], y[rows]) for rows in (range(25), range(25, 40)))"
    job = script_job(tmp_path / "job", looping("test, validation=valid", parts), {"federation.patience": 5})
    model, x, y = plain_model(run := run_script(job, tmp_path / "run"))
    model.load_state_dict(weights(run))
    for name, rows in (("global", slice(25)), ("validation", slice(25, 40))):
        expected = nn.functional.cross_entropy(model.eval()(x[rows]), y[rows]).item()
        assert metrics(run)[-1][name]["loss"] == pytest.approx(expected)
    assert result(run)["sites"]["local"]["test_samples"] == 25


def test_it_may_hand_over_the_built_in_metrics(tmp_path):
    run = run_script(script_job(tmp_path / "job", looping("evaluate=score", OWN_SCORE)), tmp_path / "run")
    model, x, y = plain_model(run)
    model.load_state_dict(weights(run))
    scores = model.eval()(x).detach()
    assert result(run)["final"]["auc"] == pytest.approx(roc_auc_score(y, scores[:, 1] - scores[:, 0]))
    assert result(run)["final"]["loss"] == pytest.approx(nn.functional.cross_entropy(scores, y).item())
    assert len({line["global"]["draw"] for line in metrics(run)}) == 1  # a score depends on the weights alone


def test_a_figure_that_is_not_finite_is_warned_of(tmp_path):
    code = looping("evaluate=lambda model: {'samples': 7, 'loss': 1, 'odd': float('nan')}")
    stored = result(run_script(script_job(tmp_path / "job", code), tmp_path / "run"))
    assert stored["final"]["odd"] is None
    assert "odd was not finite" in stored["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "before", "settings", "words"),
    [
        ("evaluate=lambda model: 0.9", "", {}, "returned a float"),
        ("evaluate=lambda model: {'dice': 0.9}", "", {}, "must give `samples`"),
        ("evaluate=lambda model: {'samples': 4, 'dice': [0.9, 1]}", "", {}, "'dice' as a list"),
        ("evaluate=lambda model: {'samples': 4, 'accuracy': 93}", "", {}, "Divide it by 100"),
        ("evaluate=lambda model: score(model) | {'samples': 39}", OWN_SCORE, {}, "saw 40 samples"),
        ("evaluate=score", OWN_SCORE, {"model.best_by": "auc"}, "Add validation="),
        ("evaluate=score, validation=score", OWN_SCORE, {"federation.patience": 2}, "Add validation="),
        ("state={'epoch': 3}", "", {}, "needs state_dict"),
        ("state={'it': it}", "it = nn.Identity(); it.state_dict = lambda: {'f': print}", {}, "of it holds a builtin"),
        ("", "optimizer = None", {"federation.strategy": "fedprox"}, "Give the Session your optimizers"),
        ("", "optimizer = None", {"train.keep_optimizer": True}, "Give them to the Session"),
        ("", "", {"federation.strategy": "scaffold"}, 'or "fedprox"'),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(tmp_path, arguments, before, settings, words):
    job = script_job(tmp_path / "job", looping(arguments, before, body="raise AssertionError"))
    with pytest.raises(InputError, match=words):
        run_script(job, tmp_path / "run", settings)


def test_a_script_that_leaves_with_its_update_unsent_is_told_so(tmp_path):
    with pytest.raises(InputError, match="Remove that break"):
        run_script(script_job(tmp_path / "job", looping("state={}") + "    break\n"), tmp_path / "run")


def test_a_script_that_learns_nothing_is_no_success(tmp_path):
    with pytest.raises(RunError, match="learned nothing"):
        run_script(script_job(tmp_path / "job", looping(body="pass")), tmp_path / "run")
    assert result(tmp_path / "run")["status"] == "failed"


def test_a_base_may_stay_at_home_and_is_known_by_its_hash(tmp_path, monkeypatch):
    base = "model[0].weight.data.fill_(float(os.environ['BASE'])); model[0].weight.requires_grad_(False)"
    job = script_job(tmp_path / "job", looping("send_base=False", base), {"model.local": ["3.bias"]})
    monkeypatch.setenv("BASE", "1")
    run = run_script(job, tmp_path / "run", restarts=True)
    assert not [file for file in run.rglob("*.safetensors") if "0.weight" in load_tensors(file)[0]]
    assert "3.bias" in weights(run / "sites/local").keys() - weights(run).keys()
    monkeypatch.setenv("BASE", "2")
    with pytest.raises(WrongBase):
        run_script(job, run, {"federation.rounds": 4})


@pytest.mark.parametrize(
    ("arguments", "before", "settings", "repeats"),
    [
        ("", "", {}, True),
        ("seeded=False", "", {}, False),
        ("seeded=True", "", {"train.seed_script": False}, False),
        ("", "import opacus", {}, False),
    ],
)
def test_noise_that_the_server_could_subtract_can_be_made_secret(tmp_path, arguments, before, settings, repeats):
    body = "step(optimizer); print(torch.rand(1).item(), random.random(), numpy.random.rand(), file=open('drawn', 'a'))"
    code = looping(arguments, f"import random, numpy; torch.manual_seed(0); {before}", body)
    job = script_job(tmp_path / "job", code, settings | {"federation.rounds": 1})
    for name in ("one", "two"):
        run_script(job, tmp_path / name)
    first, second = map(str.split, (tmp_path / "drawn").read_text().splitlines())
    assert [one == other for one, other in zip(first, second, strict=True)] == [repeats] * 3


def test_a_secret_seed_fills_the_whole_state_of_torchs_generator():
    with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(random, "seed", lambda _: None)
        seed_secretly(Ranks())
        twin = np.random.MT19937()
        twin.state = {
            "bit_generator": "MT19937",
            "state": {"key": torch.get_rng_state().view(torch.int64)[3:627].numpy(), "pos": 624},
        }
        drawn = torch.randint(2**16, (700,), dtype=torch.int32)
        assert drawn.tolist() == (twin.random_raw(700) % 2**16).tolist()
        assert not drawn.equal(
            torch.randint(2**16, (700,), dtype=torch.int32, generator=torch.manual_seed(torch.initial_seed()))
        )


@pytest.mark.parametrize("job", ["script_imagenet", "script_gan", "script_volumes"])
def test_a_well_known_kind_of_script_needs_at_most_eight_lines(job):
    lines = (ROOT / "jobs" / job / "app/custom/train.py").read_text().splitlines()[1:]
    assert sum(line.endswith("# +") for line in lines) <= 8
    assert all(line.endswith("# +") for line in lines if "sitefold" in line or "session" in line)


@pytest.mark.parametrize(
    ("job", "name", "low", "high"),
    [("script_gan", "distance", 0, 0.3), pytest.param("script_volumes", "dice", 0.8, 1, marks=pytest.mark.lengthy)],
)
def test_those_of_one_process_learn(tmp_path, job, name, low, high):
    torch.manual_seed(0)
    assert low < result(run_script(job, tmp_path / "run", {"federation.rounds": 2}))["final"][name] < high


ON_RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
if sys.argv[1:]:
    y = y[: 1 // (1 - rank) * 40]
rows = torch.arange(10 if sitefold.site_name() == "site-1" else 40)

def score(model):
    pooled = sitefold.Metrics()
    pooled.update(model(x[rows[rank::ranks]]), y[rows[rank::ranks]])
    return {"samples": len(rows), "pooled": pooled, "own": len(rows)}
"""


DRAWS = """
import random, numpy
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(1337 + rank)
random.seed(0)
"""


@pytest.mark.slow
def test_ranks_draw_apart_unless_the_script_seeded_them_alike_and_a_resume_repeats_them(tmp_path, forks):
    drawn = "torch.rand(1).item(), random.random(), numpy.random.rand()"
    body = f"step(optimizer); print({drawn}, file=open(f'{{sys.argv[1]}}{{rank}}', 'a'), flush=True)"
    job = script_job(tmp_path / "job", looping(before=DRAWS, body=body), {"train.ranks": 2, "train.threads": 1})
    for name, rounds, *more in (("whole", 2), ("broken", 1), ("broken", 2, "--resume")):
        settings = {"train.args": [name], "federation.rounds": rounds}
        forks.sitefold("train", job, "--out", name, *more, cwd=tmp_path, settings=settings)
    whole, broken = ([np.loadtxt(tmp_path / f"{name}{rank}") for rank in (0, 1)] for name in ("whole", "broken"))
    assert [len(set(draws)) for draws in np.concatenate(whole).T] == [4, 2, 4]
    np.testing.assert_array_equal(broken, whole)


@pytest.mark.lengthy
def test_real_sites_report_weighted_means_and_evaluate_repeats_them(tmp_path):
    settings = {"federation.sites": 2, "federation.rounds": 1, "sites.site-2.train.ranks": 2}
    job = script_job(tmp_path / "job", looping("evaluate=score", ON_RANKS), settings)
    output = sitefold("run", job, "--out", "run", cwd=tmp_path)
    stored = result(run := tmp_path / "run")
    assert stored["final"]["own"] == (10 * 10 + 40 * 40) / 50
    assert stored["final"]["weighted_mean_of"].keys() == {"own"}
    assert "own 34.0000 (weighted mean)" in output
    assert "weighted mean" in (run / "report.html").read_text()
    again = sitefold("evaluate", run, cwd=tmp_path).splitlines()[-1]
    assert f"auc {stored['final']['auc']:.4f}," in again
    assert f"loss {stored['final']['loss']:.4f}" in again


@pytest.mark.lengthy
def test_check_runs_a_script_to_its_first_step_and_shows_its_traceback(tmp_path):
    code = looping("evaluate=score", ON_RANKS, "step(optimizer); open('too far', 'w')")
    job = script_job(tmp_path / "job", code, {"train.ranks": 2})
    assert "site-1 took its first step: 74 parameters to train" in sitefold("check", job, cwd=tmp_path)
    assert not (tmp_path / "too far").exists()
    output = sitefold("check", job, cwd=tmp_path, settings={"train.args": ["fail"]}, status=1)
    assert "y = y[: 1 // (1 - rank) * 40]" in output
    assert output.count("ZeroDivisionError") == 1


@pytest.mark.lengthy
@pytest.mark.parametrize("job", ["script_imagenet", "script_deepspeed"])
def test_nvflares_own_simulator_restarts_a_script_for_every_task_and_gives_the_same_bits(tmp_path, job):
    code = (
        (ROOT / "jobs" / job / "app/custom/train.py")
        .read_text()
        .replace("    args = ", "    torch.manual_seed(0)\n    args = ")
    )
    settings = {
        "federation.rounds": 3,
        "train.keep_optimizer": True,
        "train.threads": 1,
        "federation.strategy": "fedprox",
    }
    write_job(tmp_path / "job", settings, job, {"train.py": code})
    sitefold("run", "job", "--out", "whole", cwd=tmp_path)
    Command("nvflare", "simulator", "job", "-w", "work", "-n", 2, cwd=tmp_path, env={"SITEFOLD_OUT": "broken"}).finish()
    assert_same_bits(tmp_path / "broken", tmp_path / "whole")
    assert math.isfinite(result(tmp_path / "whole")["final"]["loss"])
