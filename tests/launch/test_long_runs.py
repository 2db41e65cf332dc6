"""`run --detach`, `status`, `attach` and `stop` on this machine. Those for a deployment are in test_deployment."""

import getpass
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from commands import Command, flags, result, rounds_done, sitefold, status
from in_memory import QUICK, federate
from release_1 import RUNS, STORED
from sitefold.config.job import open_job
from sitefold.errors import InputError, RunError
from sitefold.files import append_line
from sitefold.launch import control
from sitefold.launch.display import watch
from sitefold.launch.starting import locked_for_run
from sitefold.runs.folder import RunFolder, read_lines, stop_request
from sitefold.runs.request import RunRequest
from sitefold.runs.status import LaunchRecord, Submission, store_submission, write_presence

SCORE = {"accuracy": 0.5, "loss": 1.0, "samples": 10}


def held(path, resume=False):
    return locked_for_run(RunFolder(path), open_job("digits_ddp"), RunRequest(resume=resume, sites=["a", "b", "c"]))


def emit(folder, seconds_ago, kind, **fields):
    when = datetime.fromtimestamp(1e9 - seconds_ago, UTC).isoformat()
    append_line(folder.events, {"format": 1, "kind": kind, "time": when, **fields})


def test_status_shows_the_round_the_sites_the_scores_and_the_time_left(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    with held(tmp_path):
        monkeypatch.setattr("time.time", lambda: 1e9)
        assert control.status(folder)["sites"]["a"]["state"] == "starting"
        folder.amend_result(rounds_planned=10, rounds_completed=0, seconds=0)
        emit(folder, 300, "start", job="job", sites=["a", "b", "c"], rounds=10, done=0)
        emit(folder, 130, "round", round=1, trainers=["a", "b", "c"])
        assert control.status(folder)["seconds_left"] is None
        emit(folder, 120, "step", site="a", round=1, done=1, steps=2)
        assert control.status(folder)["seconds_left"] == 10 * 260 - 130

        emit(folder, 100, "fault", site="c", round=1, cause="it is away")
        emit(folder, 31, "score", round=0, score=SCORE)
        folder.amend_result(rounds_completed=1, seconds=270)
        emit(folder, 30, "round", round=2, trainers=["a", "b", "c"])
        emit(folder, 20, "step", site="a", round=2, done=3, steps=8)
        emit(folder, 10, "update", site="b", round=2, score=SCORE, seconds=1)
        emit(folder, 9, "step", site="b", round=2, done=8, steps=8)
        write_presence(folder, {"a": 1, "b": 50})
        seen = control.status(folder)
    assert (seen["status"], seen["round"], seen["seconds_left"]) == ("running", 2, 9 * 100 - 30)
    assert seen["scores"] == [{"round": 0, **SCORE}]
    sites = {name: (site["state"], site["step"], site["silent_seconds"]) for name, site in seen["sites"].items()}
    assert sites == {"a": ("training", 3, 1), "b": ("sent", None, 9), "c": ("left out", None, None)}


def test_a_run_whose_processes_died_is_not_running_and_its_pid_is_left_alone(tmp_path):
    folder = RunFolder(federate(tmp_path))
    folder.amend_result(status="running")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        LaunchRecord(pid=stranger.pid, born=1.0, detached=True).write(folder)
        assert control.status(folder)["status"] == "interrupted"
        with pytest.raises(RunError, match="--resume"):
            control.attach(folder)
        assert result(tmp_path)["status"] == "running"  # looking changes nothing
        control.stop(folder)
        assert stranger.poll() is None
        stranger.communicate(b"\n")
    assert result(tmp_path)["status"] == "interrupted"


@pytest.mark.parametrize("error", [InputError, RunError])
@pytest.mark.parametrize("seen_by", ["server", "command"])
def test_attach_ends_as_the_run_did(tmp_path, error, seen_by):
    def fail(*_):
        raise error("the cause")

    with suppress(error):
        if seen_by == "server":
            federate(tmp_path, tamper=fail)
        with held(tmp_path):
            fail()
    with pytest.raises(error, match="the cause"):
        control.attach(RunFolder(tmp_path))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stored_by_the_release_has_a_status(tmp_path, name):
    run = shutil.copytree(STORED / "runs" / name, tmp_path / name)
    seen, stored = control.status(RunFolder(run)), result(run)
    assert seen["status"] == stored["status"].replace("running", "interrupted")
    assert (seen["round"], list(seen["sites"])) == (stored["rounds_completed"], list(stored["sites"]))
    assert seen["scores"] or not stored["rounds_completed"]


def test_plain_lines_show_the_sites_progress_only_in_slow_rounds(tmp_path, capsys):
    folder = RunFolder(federate(tmp_path))
    folder.events.unlink()
    for number, began, seconds in ((1, 100, 1), (2, 99, 60), (3, 39, 1)):
        emit(folder, began, "round", round=number, trainers=["quick", "slow"])
        emit(folder, began - 0.5, "update", site="quick", round=number, score=SCORE, seconds=0.5)
        emit(folder, began - seconds, "update", site="slow", round=number, score=SCORE, seconds=seconds)
        emit(folder, began - seconds, "score", round=number, score=SCORE)
    emit(folder, 0, "end", status="completed")
    capsys.readouterr()
    watch((event for event in read_lines(folder.events)[0]), folder)
    starts = [" ".join(line.split()[:3]) for line in capsys.readouterr().out.splitlines()]
    assert starts == ["global model after", "round 2 quick", "round 2 slow", *["global model after"] * 2]


def test_a_run_that_a_server_may_have_is_neither_failed_nor_started_again(tmp_path):
    folder = RunFolder(tmp_path)
    with pytest.raises(RunError, match="sitefold attach"), held(tmp_path):
        store_submission(folder, Submission(kit=tmp_path / "kit", token="t", patience=5, resumed=False))
        raise OSError("the terminal is gone")
    assert result(tmp_path)["status"] == "running"
    with pytest.raises(InputError, match="may still be running"), held(tmp_path, resume=True):
        pass
    with pytest.raises(InputError, match="--on KIT_DIR"):
        control.status(folder)


def test_a_run_started_on_another_thread_is_stopped_through_its_server(tmp_path):
    folder, began = RunFolder(tmp_path), threading.Event()

    def run():
        with suppress(KeyboardInterrupt), held(tmp_path):
            began.set()
            while not stop_request(folder, "server").exists():
                time.sleep(0.01)
            raise KeyboardInterrupt

    threading.Thread(target=run, daemon=True).start()
    began.wait()
    control.stop(folder)
    assert result(tmp_path)["status"] == "interrupted"


def test_a_newer_launch_record_is_refused(tmp_path):
    (federate(tmp_path) / "logs/launch.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade Sitefold"):
        control.status(RunFolder(tmp_path))


def test_status_imports_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "sitefold", "status", federate(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "completed after round 3 of 3" in done.stdout
    assert " torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "digits_ddp", "--detach", "--set", "train.lrr=1"], "train.lr"),
        (["run", "digits_ddp", "--detach", "--set", "model.checkpoint=absent.pt"], "there is no file"),
        (["stop", "."], "not a run folder"),
    ],
)
def test_bad_input_fails_in_the_foreground(tmp_path, arguments, message):
    assert message in sitefold(*arguments, cwd=tmp_path, status=2)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["run", "train"])
def test_a_detached_run_lets_go_of_its_callers_pipes(tmp_path, verb):
    settings = QUICK | {"federation.rounds": 100_000, "federation.sites": 1}
    arguments = [sys.executable, "-m", "sitefold", verb, "digits_ddp", "--out", "run", "--detach", *flags(settings)]
    ours, theirs = os.pipe()
    try:
        subprocess.run(arguments, cwd=tmp_path, capture_output=True, pass_fds=[theirs], timeout=300, check=True)
        os.close(theirs)
        os.set_blocking(ours, False)
        assert os.read(ours, 1) == b""  # nothing holds its other end
        assert control.status(RunFolder(tmp_path / "run"))["status"] == "running"
    finally:
        os.close(ours)
        control.stop(RunFolder(tmp_path / "run"))
    assert result(tmp_path / "run")["status"] == "interrupted"


@pytest.mark.slow
@pytest.mark.parametrize("on", [pytest.param("sim", marks=pytest.mark.lengthy), "poc"])
def test_a_detached_run_outlives_its_command_and_stops_in_order(tmp_path, on):
    run, settings = tmp_path / "run", QUICK | {"federation.rounds": 100_000, "federation.sites": 1}
    arguments = ["run", "digits_ddp", "--on", on, "--out", "run", "--detach", *flags(settings)]
    with Command("sitefold", *arguments, cwd=tmp_path) as command:
        assert command.process.wait(500) == 0, command.output
        assert command.output.endswith("Run folder:  run\n")
        with pytest.raises(ProcessLookupError):  # nothing is left in the command's group for a hang-up to reach
            os.killpg(command.process.pid, 0)
        with Command("sitefold", "attach", "run", cwd=tmp_path) as follower:
            follower.until(lambda: "global model after round" in follower.output)
            follower.process.send_signal(signal.SIGINT)
            assert "not stopped" in follower.finish(1)
        seen = status(run)
        assert seen["status"] == "running" and seen["scores"] and seen["sites"]["site-1"]["last_seen"]
        assert "Stopped" in sitefold("stop", "run", cwd=tmp_path)
        assert not command.processes()
    assert result(run)["status"] == "interrupted"
    first, *_, last = read_lines(run / "audit.jsonl")[0]
    assert (first["submitter"]["name"], last["kind"], last["status"]) == (getpass.getuser(), "end", "interrupted")
    assert (run / "logs/command.log").stat().st_mode & 0o777 == 0o600
    federate(run, settings | {"federation.rounds": rounds_done(run) + 2}, resume=True)
    control.attach(RunFolder(run))
