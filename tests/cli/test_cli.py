"""Commands that start no run, and the errors that come before one."""

import json
import os
import subprocess
import sys

import pytest

from commands import ROOT, flags, in_process, refusal, sitefold
from job_folders import write_images, write_job
from sitefold.cli import print_table
from sitefold.config.job import bundled_jobs, numbered_sites, open_job
from sitefold.config.schema import PrivateFile
from sitefold.errors import InputError
from sitefold.runs.folder import RunFolder


@pytest.mark.parametrize("arguments", [["--help"], ["run", "digits_ddp", "--set", "train.lrr=1"], ["train", "nojob"]])
def test_help_and_settings_errors_import_no_torch(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sitefold", *arguments]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "| sitefold.cli.main" in imports
    assert " torch" not in imports


def test_a_mistyped_key_names_the_file_the_key_and_the_nearest(tmp_path):
    file = write_job(tmp_path / "job") / "app/config/job.toml"
    file.write_text(file.read_text().replace("batch_size", "batchsize"))
    output = sitefold("run", "job", cwd=tmp_path, status=2)
    assert f"{file}: unknown key `train.batchsize`. The nearest valid key is `train.batch_size`" in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "cifar10_ddp"], "jobs/digits_ddp"),
        (["run", "digit_ddp"], "Did you mean digits_ddp?"),
        (["run", "digits_ddp", "--on", "cloud"], "sim, poc, or an admin start-up kit"),
        (["run", "digits_ddp", "--set", "federation.min_sites=3"], "the run has 2 site(s)"),
        (["run", "digits_ddp", "--resume", "--out", "nowhere"], "no run to resume"),
        (["train", "digits_ddp", "--resume"], "no run of digits_ddp"),
        (["train", "imagenet_resnet50"], "needs data.path"),
        (["run", "starter", "--set", "data.path=."], 'set data.name = "folder"'),
        (["report", "."], "result.json"),
        (["export", "starter", "copy", "--no-code"], "my_model.py"),
        (["join", "digits_ddp", "--node", "1"], "train.nodes is 1"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SITEFOLD_DATA", str(tmp_path))
    assert message in refusal(*arguments)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize("command", [["run", "digits_ddp", "--out"], ["train", "digits_ddp", "--out"], ["new"]])
def test_a_users_file_is_never_replaced(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    refusal(*command, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.glob("[!.]*")] == [("report.html", "mine")]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).locked("launcher"):
        assert "Another run is using" in sitefold("run", "digits_ddp", "--out", tmp_path, cwd=tmp_path, status=2)


def test_a_new_job_is_self_contained_and_check_shows_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    in_process("new", "mön job")
    job = tmp_path / "mön job"
    assert not any(path.is_symlink() for path in job.rglob("*"))
    for part, count in (("train", 8), ("test", 2)):
        write_images(job / "images" / part, {"cat": "red", "dog": "blue"}, count)
    settings = {"data.name": "folder", "data.path": "images", "data.image_size": 8}
    in_process("check", job, *flags(settings))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    totals = next(row for row in rows if row[:1] == ["all"])
    assert totals == ["all", "8", "/", "2", "8", "/", "2"]
    assert {"cat", "dog"} <= {row[0] for row in rows if row}

    (job / "images/train/dog/torn.png").write_bytes(b"\x89PNG")
    assert "torn.png" in refusal("check", job, *flags(settings))


def test_an_error_in_the_users_code_shows_their_traceback(tmp_path):
    write_job(tmp_path / "job", {"model.name": "mine:build"}, code={"mine.py": "def build(n):\n    return n / 0\n"})
    assert 'mine.py", line 2, in build' in sitefold("check", "job", cwd=tmp_path, status=1)


def test_a_job_saved_on_windows_reads_the_same(tmp_path):
    file = write_job(tmp_path / "job") / "app/config/job.toml"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert open_job(tmp_path / "job").settings == open_job("digits_ddp").settings.model_copy(update={"format": 1})


@pytest.mark.parametrize("name", bundled_jobs())
def test_each_bundled_job_is_sound_and_shares_the_one_app(name):
    job = open_job(name)
    for site in numbered_sites(job.settings.federation.sites):
        job.site_settings(site)
    assert json.loads((job.app.parent / "meta.json").read_text())["name"] == name
    for file in (ROOT / "app/config").iterdir():
        assert (job.app / "config" / file.name).resolve() == file


def test_a_sites_own_file_wins_over_the_job():
    job = open_job("digits_ddp", {"sites.site-2.train.ranks": 3, "sites.site-2.train.steps": 7})
    private = PrivateFile.model_validate({"train": {"ranks": 4}})
    trains = [job.site_settings(*site).train for site in (["site-1"], ["site-2"], ["site-2", private])]
    assert [(train.ranks, train.steps) for train in trains] == [(2, None), (3, 7), (4, 7)]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"federation.strategy": "scaffold", "train.optimizer": "adam"}, "adaptive optimizer"),
        ({"federation.strategy": "scaffold", "federation.compression": "int8"}, "control variates"),
        ({"federation.strategy": "median", "federation.compression": "topk"}, "are zero"),
    ],
)
def test_an_unsound_combination_is_refused_with_the_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        open_job("digits_ddp", settings).site_settings("site-1")


def test_a_script_must_lie_in_custom(tmp_path):
    (write_job(tmp_path / "job") / "app/config/train.py").touch()
    with pytest.raises(InputError, match="no such file"):
        open_job(tmp_path / "job", {"train.script": "../config/train.py"}).site_settings("site-1")


def test_a_sites_own_folder_is_not_shared_out():
    private = PrivateFile.model_validate({"data": {"path": "/scans"}})
    assert open_job("cifar10_ddp", {"data.name": "folder"}).site_settings("north", private).data.split == "none"
    demo = open_job("digits_ddp").site_settings("north", private).data
    assert (demo.split, demo.path) == ("iid", None)


def test_an_empty_settings_file_is_not_taken_for_the_defaults(tmp_path):
    (write_job(tmp_path / "job") / "app/config/job.toml").write_text("")
    with pytest.raises(InputError, match="holds no settings"):
        open_job(tmp_path / "job")


@pytest.mark.parametrize("terminal", [{}, {"FORCE_COLOR": "1", "TERM": "xterm"}, {"FORCE_COLOR": "1", "TERM": "dumb"}])
def test_a_table_shows_users_text_whole_and_as_it_is(capsys, monkeypatch, terminal):
    for name, value in (terminal | {"COLUMNS": "20"}).items():
        monkeypatch.setenv(name, value)
    long = "a long name " * 20 + "ends"
    print_table(["[/b]", ":cat:"], [["猫", "1"], ["[red]", long]])
    lines = [f"[/b]   {':cat:':>{len(long)}}", f"猫     {'1':>{len(long)}}", f"[red]  {long}"]
    assert capsys.readouterr().out.splitlines() == lines


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_gets_no_traceback(tmp_path, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sitefold", "new", "job"]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with os.fdopen(writer) as output:
        ended = subprocess.run(command, cwd=tmp_path, env=environment, stdout=output, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")
