"""Runs that go wrong name the site at fault, report no false score, and keep what they had."""

import json
import shutil

import pytest

import sitefold
from commands import assert_same_bits, events, metrics, result
from in_memory import QUICK, federate
from job_folders import NORMED_MODEL, write_images, write_job, write_own_job
from sitefold.report.tables import comparison_table


def spoil(number, change, site="site-2"):
    def tamper(name, task, reply):
        if (name, task.kind, task.round) == (site, "train", number):
            change(reply)

    return tamper


def fill(value, ending=""):
    return lambda reply: [
        t.fill_(value) for k, t in reply.tensors.items() if t.is_floating_point() and k.endswith(ending)
    ]


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return federate(tmp_path_factory.mktemp("clean"))


@pytest.fixture(scope="module")
def site_2_away_in_round_2(tmp_path_factory):
    def away(site, task):
        return (site, task.kind, task.round) == ("site-2", "train", 2)

    return federate(tmp_path_factory.mktemp("away"), {"federation.min_sites": 1}, absent=away)


@pytest.mark.parametrize(
    "change",
    [fill(1e30), fill(1e4), lambda reply: reply.fields["training"].update(samples=10**15)],
    ids=["1e30", "1e4", "samples"],
)
def test_an_enormous_update_is_refused_and_its_site_named(tmp_path, clean, site_2_away_in_round_2, change):
    with pytest.raises(sitefold.RunError, match="site-2: its update was refused") as caught:
        federate(tmp_path / "all", tamper=spoil(3, change))
    assert "site-1" not in str(caught.value)
    assert_same_bits(federate(tmp_path / "all", resume=True), clean)

    run = federate(tmp_path / "run", {"federation.min_sites": 1}, tamper=spoil(2, change))
    assert_same_bits(run, site_2_away_in_round_2)


@pytest.mark.parametrize(("ending", "name"), [("running_mean", "buffers"), ("extra/5.bias", "extras")])
def test_so_is_what_comes_beside_the_weights(tmp_path, ending, name):
    settings = {"model.name": "normed:build", "federation.strategy": "scaffold"}
    job = write_job(tmp_path / "job", settings, code={"normed.py": NORMED_MODEL})
    with pytest.raises(sitefold.RunError, match=f"site-2: its update was refused: the norm of its {name}"):
        federate(tmp_path / "run", job=job, tamper=spoil(2, fill(1e30, ending)))


def test_a_very_large_update_is_warned_of(tmp_path):
    (warning,) = result(federate(tmp_path, tamper=spoil(3, fill(2.0))))["warnings"]
    assert "round 3 the update of site-2 dwarfed" in warning


@pytest.mark.parametrize("number", [1, pytest.param(2, marks=pytest.mark.lengthy), 3])
def test_a_round_that_ruins_the_model_is_taken_back(tmp_path, number):
    settings = {"model.name": "normed:build", "federation.compression": "int8"}
    job, run = write_job(tmp_path / "job", settings, code={"normed.py": NORMED_MODEL}), tmp_path / "run"
    with pytest.raises(sitefold.RunError, match=rf"Round {number} ruined.*site-2 is at fault.*to round {number - 1},"):
        federate(run, job=job, tamper=spoil(number, fill(-1e9, "running_var")))
    assert (result(run)["status"], result(run)["rounds_completed"], result(run)["final"]) == (
        "failed",
        number - 1,
        None,
    )
    assert len(metrics(run)) == number - 1
    assert not any("refused" in fault["cause"] for fault in events(run, "fault"))
    assert not (run / "model.safetensors").exists()
    clean = federate(tmp_path / "clean", job=job)
    assert_same_bits(federate(run, job=job, resume=True), clean)
    assert [record["global"] for record in metrics(run)] == [record["global"] for record in metrics(clean)]


def test_a_round_that_ruins_the_model_is_taken_back_though_its_score_is_not_due(tmp_path):
    settings = {"model.name": "normed:build", "federation.score_every": 3}
    job = write_job(tmp_path / "job", settings, code={"normed.py": NORMED_MODEL})
    with pytest.raises(sitefold.RunError, match=r"Round 1 ruined.*site-2 is at fault.*to round 0,"):
        federate(tmp_path / "run", job=job, tamper=spoil(1, fill(-1e9, "running_var")))


@pytest.mark.parametrize("number", [2, 3])
def test_a_lone_sites_enormous_update_is_taken_back_too(tmp_path, number):
    with pytest.raises(sitefold.RunError, match=f"Round {number} ruined.*site-1 is at fault"):
        federate(tmp_path, {"federation.sites": 1}, tamper=spoil(number, fill(1e30), "site-1"))
    assert result(tmp_path)["best"]["round"] == result(tmp_path)["rounds_completed"] == number - 1


@pytest.mark.parametrize("settings", [{"federation.strategy": "median"}, {"federation.max_update_norm": 1.0}], ids=str)
def test_a_robust_run_needs_no_refusal(tmp_path, settings):
    run = federate(tmp_path, settings | {"federation.sites": 3}, tamper=spoil(2, fill(1e30)))
    assert (events(run, "fault"), result(run)["final"]["loss"] < 3) == ([], True)


def test_test_data_that_gives_no_finite_loss_is_its_sites_fault(tmp_path):
    code = "whole = load\ndef load(path, train):\n    data = whole(path, train)\n"
    code += "    data.tensors[0][0] = 0 if train else torch.nan\n    return data"
    job, _ = write_own_job(tmp_path / "job", code)
    with pytest.raises(sitefold.RunError, match="the loss on its test data is not finite"):
        federate(tmp_path / "all", job=job)
    assert (result(tmp_path / "all")["rounds_completed"], result(tmp_path / "all")["final"]) == (3, None)
    stored = result(federate(tmp_path / "run", {"federation.min_sites": 1}, job))
    assert len(stored["final"]["sites"]) == len(stored["warnings"]) == 1
    assert stored["final"]["loss"] < 3


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/round-*", "checkpoints/start*"])
def test_a_resume_without_checkpoints_touches_nothing(tmp_path, lost):
    for path in list(federate(tmp_path).glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = files(tmp_path)
    with pytest.raises(sitefold.InputError, match="checkpoints are missing"):
        sitefold.run("digits_ddp", out=tmp_path, resume=True, settings=QUICK)
    assert files(tmp_path) == before


def test_a_stop_while_comparing_keeps_the_final_score(tmp_path):
    seen = []

    def stop(kind):
        def tamper(site, task, reply):
            if task.kind == kind:
                seen.append(result(tmp_path / "run"))  # all that a kill would leave
                raise KeyboardInterrupt

        return tamper

    settings = {"federation.compare_alone": True}
    for kind in ("alone", "hello"):
        with pytest.raises(KeyboardInterrupt):
            federate(tmp_path / "run", settings, tamper=stop(kind), resume=kind == "hello")
    whole = result(federate(tmp_path / "whole", settings))
    for stored in (*seen, result(tmp_path / "run")):
        assert (stored["final"], stored["sites"]["site-2"]["score"]) == (
            whole["final"],
            whole["sites"]["site-2"]["score"],
        )
    assert result(federate(tmp_path / "run", settings, resume=True))["comparison"] == whole["comparison"]


def test_a_site_that_does_not_share_its_own_model_sends_none(tmp_path):
    sent = set()

    def note(site, task, reply):
        sent.update([site] if task.kind == "alone" and reply.tensors else [])

    run = federate(tmp_path, {"federation.compare_alone": True}, tamper=note, share={"site-2": {"own_model": False}})
    assert sent == {"site-1"}
    assert {model: list(row) for model, row in result(run)["comparison"].items()} == {
        model: ["site-1", "site-2"] for model in ("global", "site-1")
    }
    assert [(f["site"], "does not share" in f["cause"]) for f in events(run, "fault")] == [("site-2", True)]


def test_a_late_site_with_a_class_of_its_own_is_told_why(tmp_path):
    settings = {"data.name": "folder", "data.image_size": 8, "federation.min_sites": 1}
    for site, colour in (("site-1", "blue"), ("site-2", "green")):
        settings[f"sites.{site}.data.path"] = str(write_images(tmp_path / site, {"red": "red", colour: colour}))
    run = federate(tmp_path / "run", settings, "starter", absent=lambda s, task: (s, task.kind) == ("site-2", "hello"))
    assert "fixed without site-2" in result(run)["warnings"][0]
    assert "data.classes" in metrics(run)[0]["missed"]["site-2"]
    assert "green" not in json.dumps([events(run, "fault"), result(run)["warnings"]])


def test_a_site_may_be_named_global(tmp_path):
    named = federate(tmp_path / "named", {"federation.compare_alone": True}, sites=["global", "north"])
    usual = federate(tmp_path / "usual", {"federation.compare_alone": True})
    assert {path.name for path in named.glob("tensorboard/*")} == {"global", "global (site)", "north"}
    rows, expected = (comparison_table(result(run)).rows for run in (named, usual))
    assert [row[1:] for row in rows] == [row[1:] for row in expected]
