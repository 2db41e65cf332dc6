"""The job folders, settings, commands and calls that users wrote for release 0044250 still work."""

import json
import re

import pytest
from safetensors.torch import load_file

import sitefold
from commands import Command, in_process
from release_1 import STORED, python_surface, write_project

SURFACE = json.loads((STORED / "surface.json").read_text())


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
def test_a_command_still_has_its_flags(capsys, name):
    with pytest.raises(SystemExit):
        in_process(name, "--help")
    assert set(SURFACE["commands"][name]) <= set(re.findall(r"-[-\w]+", capsys.readouterr().out))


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


def test_a_sites_own_file_is_still_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    (tmp_path / "local/sitefold.toml").write_text("".join(f"share.{key} = true\n" for key in SURFACE["share"]))
    in_process("site", "approve", tmp_path, STORED / "jobs/script_ddp")
    in_process("check", STORED / "jobs/digits_ddp", "--site-file", "local/sitefold.toml")


@pytest.mark.parametrize("job", sorted((STORED / "jobs").iterdir()), ids=lambda job: job.name)
def test_a_job_folder_still_opens(tmp_path, job):
    in_process("export", job, tmp_path / "copy")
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
