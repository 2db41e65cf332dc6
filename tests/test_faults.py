"""Faults in real processes. A run that survives them must have the bits of one in which the site was simply away."""

import json
import signal

import pytest

from commands import Command, assert_same_bits, events, flags, metrics, result, rounds_done, sitefold
from in_memory import QUICK, federate
from job_folders import write_saboteur_job
from saboteur import SPOILERS

CAUSES = {
    "nan": "NaN",
    "infinity": "infinity",
    "shape": "shape",
    "type": "float64",
    "missing": "missing",
    "extra": "stowaway",
    "zero weight": "0 samples",
    "negative weight": "-5 samples",
    "round": "it is for round",
    "crash": "crashed",
    "kill": "crashed",
}


def sabotage(deeds, site="site-2"):
    return {"SABOTAGE": json.dumps({site: deeds})}


def test_bad_updates_and_dead_ranks_cost_only_their_own_rounds(tmp_path):
    deeds = dict(enumerate(SPOILERS, start=1)) | {10: "crash", 12: "kill"}
    settings = QUICK | {"federation.rounds": 13, "federation.min_sites": 1, "federation.compression": "none"}
    settings |= {"train.keep_optimizer": True}
    write_saboteur_job(tmp_path / "job", settings)
    output = sitefold("run", "job", "--out", "run", cwd=tmp_path, env=sabotage(deeds))
    run = tmp_path / "run"
    for record in metrics(run):
        deed = deeds.get(record["round"])
        assert list(record["missed"]) == (["site-2"] if deed else [])
        assert not deed or CAUSES[deed] in record["missed"]["site-2"]
    assert "round 1  site-2 is left out" in output
    assert 'saboteur.py", line' in output
    assert [site["rounds_joined"] for site in result(run)["sites"].values()] == [13, 2]
    reference = federate(tmp_path / "reference", settings, absent=lambda s, task: s == "site-2" and task.round in deeds)
    assert_same_bits(run, reference)


@pytest.mark.slow
def test_a_hung_rank_is_ended_and_a_slow_one_is_waited_for(tmp_path):
    """The slow round is longer than site_timeout, as one of many minutes is by default."""
    settings = QUICK | {"federation.rounds": 3, "federation.min_sites": 1}
    write_saboteur_job(tmp_path / "job", settings | {"federation.round_timeout": 40, "federation.site_timeout": 20})
    sitefold("run", "job", "--out", "run", cwd=tmp_path, env=sabotage({1: 25, 2: "hang"}))
    slow, hung, after = metrics(tmp_path / "run")
    assert slow["missed"] == after["missed"] == {}
    assert hung["missed"] == {"site-2": "it passed round_timeout"}


def test_too_few_sites_fail_the_run_with_the_ranks_own_traceback(tmp_path):
    write_saboteur_job(tmp_path / "job", QUICK | {"sites.site-2.train.ranks": 2})
    output = sitefold("run", "job", "--out", "run", cwd=tmp_path, env=sabotage({2: "crash"}), status=1)
    assert "ZeroDivisionError: cannot read /scans/patient-0042.png" in output
    stored = result(tmp_path / "run")
    assert (stored["status"], stored["rounds_completed"]) == ("failed", 1)
    assert "site-2: its trainer crashed" in stored["error"]
    assert "patient" not in (tmp_path / "run/logs/events.jsonl").read_text() + stored["error"]


def kill_everything(command):
    command.kill_all()


def kill_command(command):
    command.process.kill()
    command.finish(-signal.SIGKILL)


def kill_server(command):
    for process in command.processes("runner_process") or command.processes("nvflare.cli simulator")[-1:]:
        process.kill()
    assert "--resume" in command.finish(1)


def terminate(command):
    command.process.terminate()
    assert "--resume" in command.finish(1)


@pytest.mark.parametrize(
    ("on", "blows"),
    [
        ("sim", [kill_command, terminate]),
        pytest.param("sim", [kill_server], marks=pytest.mark.slow),
        pytest.param("poc", [kill_server, kill_everything], marks=pytest.mark.slow),
    ],
    ids=["sim", "sim-server", "poc"],
)
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, on, blows):
    settings = QUICK | {"federation.rounds": 30, "federation.strategy": "fedopt", "federation.compression": "int8"}
    settings |= {"train.schedule": "cosine", "data.augment": True}
    run, arguments = tmp_path / "run", ["run", "digits_ddp", "--on", on, "--out", "run", *flags(settings)]
    env = {"HOME": tmp_path / "home", "TMPDIR": tmp_path}
    for number, blow in enumerate(blows):
        with Command("sitefold", *arguments, *["--resume"][:number], cwd=tmp_path, env=env) as command:
            target = rounds_done(run) + 2
            command.until(lambda target=target: rounds_done(run) >= target)
            blow(command)
        assert rounds_done(run) < 30
        assert result(run)["status"] == {terminate: "interrupted", kill_server: "failed"}.get(blow, "running")
    sitefold(*arguments, "--resume", cwd=tmp_path, env=env)
    reference = federate(tmp_path / "reference", settings)
    assert_same_bits(run, reference)
    assert [(r["round"], r["global"]) for r in metrics(run)] == [(r["round"], r["global"]) for r in metrics(reference)]
    assert not events(run, "fault")
    assert not (tmp_path / "home/.nvflare").exists()
