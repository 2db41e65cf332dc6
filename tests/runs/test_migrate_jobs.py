"""The two promises to users of release 0044250: what they wrote still runs, and what they ran still resumes."""

import json
import logging
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import sitefold
from commands import Command, metrics, result, weights
from commands import sitefold as command
from in_memory import federate
from release_1 import RUNS, STORED, python_surface, write_project

SURFACE = json.loads((STORED / "surface.json").read_text())
CLOSE = {"rtol": 0, "atol": 1e-6}  # the last bits depend on the processor


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Not where the release had it, so its runs have moved too."""
    shutil.copytree(STORED / "runs", write_project(tmp_path) / "runs")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_python_api_still_takes_the_same_calls():
    now = python_surface(sitefold)
    for name, parameters in SURFACE["python"].items():
        assert name in now
        added = [parameter for parameter in now[name] if parameter not in parameters]
        assert all("=" in parameter or "*" in parameter for parameter in added), name
        assert set(parameters) <= set(now[name]), name
        positional = [parameter for parameter in parameters if parameter.startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_a_command_still_has_its_flags(tmp_path, name):
    assert set(SURFACE["commands"][name]) <= set(re.findall(r"-[-\w]+", command(name, "--help", cwd=tmp_path)))


def test_each_settings_key_and_each_named_value_is_still_taken(tmp_path):
    def refusal(key, value):
        with pytest.raises(sitefold.InputError) as caught:
            sitefold.run(STORED / "jobs/digits_ddp", settings={key: value}, out=tmp_path, resume=True)
        return str(caught.value)

    assert "unknown key" in refusal("train.never_was", [[]])
    for key, values in SURFACE["settings"].items():
        assert "unknown key" not in refusal(key, [[]])
        for value in values:
            assert "no run to resume" in refusal(key, value)  # which comes after the settings are read


def test_a_sites_own_file_is_still_taken(tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "local/sitefold.toml").write_text("".join(f"share.{key} = true\n" for key in SURFACE["share"]))
    command("site", "approve", ".", STORED / "jobs/script_ddp", cwd=tmp_path)
    command("check", STORED / "jobs/script_ddp", "--site-file", "local/sitefold.toml", cwd=tmp_path)


@pytest.mark.parametrize("job", sorted((STORED / "jobs").iterdir()), ids=lambda job: job.name)
def test_a_job_folder_still_opens(tmp_path, job):
    command("export", job, "copy", cwd=tmp_path)
    for shared in (STORED / "app/config").iterdir():  # the next test has NVFlare load the classes that these name
        assert (tmp_path / "copy/app/config" / shared.name).read_text() == shared.read_text()


def test_a_job_with_its_own_script_and_strategy_runs_under_nvflare_simulator(tmp_path):
    file = write_project(tmp_path, "script_ddp") / "job/app/config/job.toml"
    text = file.read_text().replace('ranks = "auto"', "ranks = 1")
    file.write_text(text.replace("rounds = 5", 'rounds = 2\nstrategy = "release_strategy:Counting"'))
    arguments = ["simulator", "job", "-w", tmp_path / "workspace", "-n", 2, "-t", 2]
    output = Command("nvflare", *arguments, cwd=tmp_path, env={"SITEFOLD_OUT": "run"}).finish()
    run = sitefold.Result.load(tmp_path / "run")
    assert (run.status, run.rounds_completed, run.final.samples) == ("completed", 2, 600), output
    assert run.final.accuracy > 0.8
    assert load_file(tmp_path / "run/checkpoints/round-000002.safetensors")["strategy/rounds"] == 2


@pytest.mark.parametrize("name", RUNS)
def test_a_half_done_run_resumes_to_the_releases_own_result(project, caplog, name):
    caplog.set_level(logging.INFO)
    run, unbroken = project / "runs" / name, project / f"runs/{name}-finished"
    earlier = metrics(run)
    assert result(run)["rounds_completed"] == 2
    federate(run, RUNS[name], "job", resume=True)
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
        assert_scores(command("evaluate", run, cwd=project), result(unbroken)["final"])


def assert_scores(output, expected):
    line = output.splitlines()[-1]
    assert f"accuracy {expected['accuracy']:.2%}" in line
    assert f"on {expected['samples']} samples" in line
    assert float(re.search(r"loss ([\d.]+)", line)[1]) == pytest.approx(expected["loss"], abs=1e-4)


def test_a_finished_run_still_loads_reports_scores_and_predicts(project):
    run, stored = project / "runs/topk-finished", result(project / "runs/topk-finished")
    loaded = sitefold.Result.load(run)
    assert (loaded.status, loaded.rounds_completed, loaded.best_round) == ("completed", 4, stored["best"]["round"])
    assert (loaded.final.accuracy, loaded.sites["site-2"].rounds_joined) == (stored["final"]["accuracy"], 4)
    assert_scores(command("report", run, cwd=project).partition("\nRun folder")[0], stored["final"])
    assert "site-2" in (run / "report.html").read_text()
    assert_scores(command("evaluate", run, cwd=project), stored["final"])
    predicted = command("predict", "runs/holdout-finished", "images/red/0.png", cwd=project)
    assert (STORED / "predicted.txt").read_text() in predicted


def test_a_finished_run_that_has_moved_is_scored_on_its_own_hold_out(project):
    run = project / "runs/holdout-finished"
    assert_scores(command("evaluate", run, cwd=project), result(run)["final"])
    assert_scores(command("evaluate", run, "--set", "data.path=images", cwd=project), result(run)["final"])
