"""Runs that releases 0044250 (format 1) and 626efdd (format 2) really wrote open, resume and predict as they did."""

import csv
import json
import logging
import re
import shutil

import pytest
import torch
from opacus.accountants import PRVAccountant, RDPAccountant

import release_1
import release_2
from commands import in_process, metrics, result, weights
from in_memory import federate
from private_release import RUN, SETTINGS
from release_2 import AS_WRITTEN, JOBS, PREDICTED
from sitefold import InputError, Result
from sitefold.config.schema import Privacy, Require
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import overall
from sitefold.privacy.dp_budget import Ledger, total_spent
from sitefold.report.page import write_report
from sitefold.runs.checkpoints import read_site_notes, save_tensors
from sitefold.runs.migrate import rules_since

CLOSE = {"rtol": 0, "atol": 1e-6}  # the last bits depend on the processor


@pytest.fixture
def first(tmp_path, monkeypatch):
    """The first release's project. It is not where the release had it, so its runs have moved too."""
    shutil.copytree(release_1.STORED / "runs", release_1.write_project(tmp_path) / "runs")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def second(tmp_path, monkeypatch):
    release_2.write_project(tmp_path, release_2.STORED / "app")
    for name in ("runs", "base"):
        shutil.copytree(release_2.STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def printed(capsys):
    def by_command(*words):
        capsys.readouterr()
        in_process(*words)
        return capsys.readouterr().out

    return by_command


def assert_scores(output, expected):
    line = output.splitlines()[-1]
    assert f"accuracy {expected['accuracy']:.2%}" in line
    assert f"on {expected['samples']} samples" in line
    assert float(re.search(r"loss ([\d.]+)", line)[1]) == pytest.approx(expected["loss"], abs=1e-4)


@pytest.mark.parametrize("name", release_1.RUNS)
def test_format_1_a_half_done_run_resumes_to_the_releases_own_result(first, printed, caplog, name):
    caplog.set_level(logging.INFO)
    run, unbroken = first / "runs" / name, first / f"runs/{name}-finished"
    earlier = metrics(run)
    assert result(run)["rounds_completed"] == 2
    federate(run, release_1.RUNS[name], "job", resume=True)
    for model in ("model", "best"):
        torch.testing.assert_close(weights(run, model), weights(unbroken, model), **CLOSE)
    assert result(run)["best"]["round"] == result(unbroken)["best"]["round"]
    assert [record["round"] for record in metrics(run)] == [1, 2, 3, 4]
    assert metrics(run)[0] == earlier[0]
    for record, expected in zip(metrics(run), metrics(unbroken), strict=True):
        assert {key: record["global"][key] for key in expected["global"]} == pytest.approx(expected["global"], abs=1e-5)
    if name == "topk":  # starting the round again would give the same weights
        assert "checkpoint after step 9" in caplog.text
    if name == "holdout":
        assert result(run)["best"]["round"] == 1
        assert_scores(printed("evaluate", run), result(unbroken)["final"])


def test_format_1_a_finished_run_still_loads_reports_scores_and_predicts(first, printed):
    run, stored = first / "runs/topk-finished", result(first / "runs/topk-finished")
    loaded = Result.load(run)
    assert (loaded.status, loaded.rounds_completed, loaded.best_round) == ("completed", 4, stored["best"]["round"])
    assert (loaded.final.accuracy, loaded.sites["site-2"].rounds_joined) == (stored["final"]["accuracy"], 4)
    assert_scores(printed("report", run).partition("\nRun folder")[0], stored["final"])
    assert "site-2" in (run / "report.html").read_text()
    assert_scores(printed("evaluate", run), stored["final"])
    predicted = printed("predict", "runs/holdout-finished", "images/red/0.png")
    assert (release_1.STORED / "predicted.txt").read_text() in predicted


def test_format_1_a_finished_run_that_has_moved_is_scored_on_its_own_hold_out(first, printed):
    run = first / "runs/holdout-finished"
    assert_scores(printed("evaluate", run), result(run)["final"])
    assert_scores(printed("evaluate", run, "--set", "data.path=images"), result(run)["final"])


@pytest.mark.parametrize("name", JOBS)
def test_format_2_a_half_done_run_resumes_to_the_releases_own_result(second, name):
    run, unbroken = second / "runs" / name, second / f"runs/{name}-finished"
    assert result(run)["rounds_completed"] == 2
    federate(run, AS_WRITTEN, name, resume=True)
    torch.testing.assert_close(weights(run), weights(unbroken), **CLOSE)
    assert result(run)["final"]["samples"] == result(unbroken)["final"]["samples"]
    assert result(run)["best"]["round"] == result(unbroken)["best"]["round"]


@pytest.mark.parametrize("name", [name for name in JOBS if name != "texts"])  # whose base has moved
def test_format_2_a_finished_run_reports_and_scores_as_it_did(second, name):
    run = second / f"runs/{name}-finished"
    write_report(run)
    assert "site-2" in (run / "report.html").read_text()
    again, stored = overall(TrainedModel(run, False, {}).scores()), result(run)["final"]
    assert (again["samples"], again["loss"]) == (stored["samples"], pytest.approx(stored["loss"], abs=1e-5))


@pytest.mark.parametrize("name", PREDICTED)
def test_format_2_a_finished_run_predicts_as_it_did(second, name):
    in_process("predict", f"runs/{name}-finished", PREDICTED[name], "--out", "now.csv")
    now, then = (
        list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))
        for file in (second / "now.csv", release_2.STORED / f"predicted-{name}.csv")
    )
    column = "p_died" if name == "classes" else "prediction"
    assert [float(row[column]) for row in now[:12]] == pytest.approx([float(row[column]) for row in then], abs=1e-4)


def test_format_2_a_table_that_has_changed_is_not_scored_without_a_record_of_the_trained_rows(second):
    file = second / "visits.csv"
    file.write_text("".join(f"{line},note\n" for line in file.read_text().splitlines()))
    run = second / "runs/classes-finished"
    stored = (run / "result.json").read_text().replace("/somewhere/project", str(second))
    (run / "result.json").write_text(stored)
    with pytest.raises(InputError, match="has changed since the run"):
        TrainedModel(run, False, {}).scores()


def test_format_2_a_sites_own_model_has_the_rules_of_its_run(tmp_path):
    site = {"format": 1, "name": "a", "index": 0, "count": 2, "run": "b", "settings": {}, "fingerprint": {}}
    save_tensors(tmp_path / "model.safetensors", {}, {"format": 1, "site": site | {"first_format": 2}})
    assert read_site_notes(tmp_path / "model.safetensors").rules == rules_since(2) != rules_since(3)


def entries(run):
    return json.loads((run / "sites/site-1/state/ledger.json").read_text())["entries"]


def by_opacus(accountant, *history):
    accountant.history = list(history)
    return accountant.get_epsilon(1e-5)


def test_a_stored_ledger_keeps_its_price_and_new_runs_add_to_it(tmp_path):
    file, require = tmp_path / "ledger.json", Require(max_epsilon=4)
    shutil.copy(RUN / "sites/site-1/state/ledger.json", file)
    stored = entries(RUN)
    earlier = (stored[0]["noise_multiplier"], stored[0]["sample_rate"], 12)
    assert total_spent(file, require) == pytest.approx(before := by_opacus(RDPAccountant(), earlier))
    ledger = Ledger(file, "new", Privacy(epsilon=2.0), require, 0.1, 10)
    assert ledger.charge(10, "new", 1, False) == 10
    added = by_opacus(PRVAccountant(), earlier, (ledger.noise, 0.1, 10)) - by_opacus(PRVAccountant(), earlier)
    assert before < total_spent(file, require) == pytest.approx(before + added)
    assert json.loads(file.read_text())["entries"][:3] == stored


def test_a_stored_run_resumes_with_its_own_rate_noise_and_accountant(second, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    ended = result(federate(run, SETTINGS | {"federation.patience": 1}, "classes", resume=True))
    assert len({(entry["noise_multiplier"], entry["sample_rate"]) for entry in entries(run)}) == 1
    spent = ended["sites"]["site-1"]["privacy"]
    history = (spent["noise_multiplier"], spent["sample_rate"], 16)
    assert 2.99 < spent["epsilon"] == pytest.approx(by_opacus(RDPAccountant(), history))
    assert (ended["status"], spent["unit"]) == ("completed", "patient")
    assert ended["best"]["round"] == ended["rounds_completed"]
    assert ended["final"]["noised_by"] > 0
