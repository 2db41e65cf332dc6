"""Faults in real processes. A run that survives them must have the bits of one in which the site was simply away."""

import json
import os
import signal
from pathlib import Path

import pytest

from commands import Command, assert_same_bits, events, metrics, result, rounds_done, sitefold
from in_memory import QUICK, federate
from job_folders import write_job, write_saboteur_job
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
    "hang": "it passed round_timeout",
}


def sabotage(deeds, site="site-2"):
    return {"SABOTAGE": json.dumps({site: deeds})}


@pytest.mark.slow
def test_bad_updates_and_dead_or_hung_ranks_cost_only_their_own_rounds(tmp_path, forks):
    deeds = dict(enumerate(SPOILERS, start=1)) | {10: "crash", 12: "kill", 14: "hang"}
    settings = QUICK | {"federation.rounds": 15, "federation.min_sites": 1, "federation.compression": "none"}
    settings |= {"train.keep_optimizer": True, "federation.round_timeout": 12}  # a round takes under a second
    write_saboteur_job(tmp_path / "job", settings)
    output = forks.sitefold("run", "job", "--out", "run", cwd=tmp_path, env=sabotage(deeds))
    run = tmp_path / "run"
    for record in metrics(run):
        deed = deeds.get(record["round"])
        assert list(record["missed"]) == (["site-2"] if deed else [])
        assert not deed or CAUSES[deed] in record["missed"]["site-2"]
    assert "round 1  site-2 is left out" in output
    assert 'saboteur.py", line' in output
    assert [site["rounds_joined"] for site in result(run)["sites"].values()] == [15, 3]
    reference = federate(tmp_path / "reference", settings, absent=lambda s, task: s == "site-2" and task.round in deeds)
    assert_same_bits(run, reference)


@pytest.mark.lengthy
def test_a_hung_rank_is_ended_and_a_slow_one_is_waited_for(tmp_path):
    """The slow round is longer than site_timeout, as one of many minutes is by default."""
    settings = QUICK | {"federation.rounds": 3, "federation.min_sites": 1}
    write_saboteur_job(tmp_path / "job", settings | {"federation.round_timeout": 40, "federation.site_timeout": 20})
    sitefold("run", "job", "--out", "run", cwd=tmp_path, env=sabotage({1: 25, 2: "hang"}))
    slow, hung, after = metrics(tmp_path / "run")
    assert slow["missed"] == after["missed"] == {}
    assert hung["missed"] == {"site-2": "it passed round_timeout"}


@pytest.mark.slow
def test_a_site_that_hangs_on_its_data_does_not_hang_the_run(tmp_path, forks):
    load = f"import time\n\ndef load(path, train):\n    open('{tmp_path}/loading', 'w')\n    time.sleep(3600)\n"
    write_job(tmp_path / "job", QUICK | {"data.name": "stuck:load"}, code={"stuck.py": load})
    for seconds in (3, 15, 45, 135):  # on a busy machine, the deadline may pass before the site has reached its data
        settings = {"federation.start_timeout": seconds}
        output = forks.sitefold("run", "job", "--sites", 1, cwd=tmp_path, settings=settings, status=1)
        if (tmp_path / "loading").exists():
            break
    assert (tmp_path / "loading").exists()
    assert "site-1: it was not ready in time" in output


@pytest.mark.slow
def test_too_few_sites_fail_the_run_with_the_ranks_own_traceback(tmp_path, forks):
    write_saboteur_job(tmp_path / "job", QUICK | {"sites.site-2.train.ranks": 2})
    output = forks.sitefold("run", "job", "--out", "run", cwd=tmp_path, env=sabotage({2: "crash"}), status=1)
    assert "ZeroDivisionError: cannot read /scans/patient-0042.png" in output
    stored = result(tmp_path / "run")
    assert (stored["status"], stored["rounds_completed"]) == ("failed", 1)
    assert "site-2: its trainer crashed" in stored["error"]
    assert not (tmp_path / "run/sites/site-2/errors/round-2.txt").stat().st_mode & 0o077
    assert "patient" not in (tmp_path / "run/logs/events.jsonl").read_text() + stored["error"]


@pytest.mark.slow
def test_an_exception_in_the_agent_costs_one_round_and_stays_at_the_site(tmp_path, forks):
    """Its record cannot be written in round 2. A stalled agent would instead be waited for until round_timeout."""
    settings = QUICK | {"federation.min_sites": 1, "federation.round_timeout": 100.0}
    write_saboteur_job(tmp_path / "job", settings)
    forks.sitefold("run", "job", "--out", "run", cwd=tmp_path, env=sabotage({2: "block the record"}))
    assert [record["missed"] for record in metrics(tmp_path / "run")] == [{}, {"site-2": "its trainer crashed"}, {}]
    assert "IsADirectoryError" in (tmp_path / "run/sites/site-2/site.log").read_text()
    assert "IsADirectoryError" not in (tmp_path / "run/logs/nvflare.log").read_text()


DIE_AT_THE_FIRST_PULL = """
import os, signal, sys
from contextlib import suppress

if "sitefold.flare.agent" in sys.orig_argv:
    from nvflare.app_common.np.np_downloader import ArrayDownloadable

    produce = ArrayDownloadable.produce

    def die_once(*arguments, **options):
        with suppress(FileExistsError):
            os.mkdir(os.path.join(os.path.dirname(__file__), "died"))
            os.kill(os.getpid(), signal.SIGKILL)
        return produce(*arguments, **options)

    ArrayDownloadable.produce = die_once
"""


@pytest.mark.lengthy
def test_an_agent_that_dies_while_its_update_is_fetched_costs_one_round(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DIE_AT_THE_FIRST_PULL)
    write_job(tmp_path / "job", QUICK | {"federation.min_sites": 1})
    sitefold("run", "job", "--on", "poc", "--out", "run", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert [list(record["missed"].values()) for record in metrics(tmp_path / "run")] == [
        ["its trainer crashed"],
        [],
        [],
    ]


def kill_command(command, run):
    command.process.kill()
    command.finish(-signal.SIGKILL)


def terminate(command, run):
    command.process.terminate()
    assert "--resume" in command.finish(1)
    assert result(run)["status"] == "interrupted"


def kill_server_in_mid_upload(command, run):
    (server,) = command.processes("runner_process")
    spool = Path(server.environ()["TMPDIR"])
    command.until(lambda: any(files for folder, _, files in os.walk(spool) if "tensor_offload" in folder))
    server.kill()
    assert "--resume" in command.finish(1)
    assert result(run)["status"] == "failed"
    assert not spool.exists()


def kill_everything_in_mid_save(command, run):
    everything = command.processes()
    command.until(lambda: any(run.glob("checkpoints/.*")))
    for process in everything:
        process.kill()
    command.kill_all()


WIDE_MODEL = """
from torch import nn

def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 66_000), nn.Tanh(), nn.Linear(66_000, num_classes))
"""
LARGE = {"model.name": "large_model:build", "train.steps": 1, "train.lr": 1e-4, "federation.rounds": 10}


@pytest.mark.parametrize(
    ("on", "settings", "blows"),
    [
        pytest.param("sim", {"federation.rounds": 30}, [kill_command, terminate], marks=pytest.mark.slow),
        pytest.param("poc", LARGE, [kill_server_in_mid_upload, kill_everything_in_mid_save], marks=pytest.mark.lengthy),
    ],
    ids=["sim", "poc"],
)
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, on, settings, blows, forks):
    settings = QUICK | settings | {"federation.strategy": "fedopt", "federation.compression": "int8"}
    settings |= {"train.schedule": "cosine", "data.augment": True}
    job = write_job(tmp_path / "job", settings, code={"large_model.py": WIDE_MODEL})
    run, arguments = tmp_path / "run", ["run", job, "--on", on, "--out", "run"]
    env = {"HOME": tmp_path / "home", "TMPDIR": tmp_path}
    for number, blow in enumerate(blows):
        with Command("sitefold", *arguments, *["--resume"][:number], cwd=tmp_path, env=env) as command:
            target = rounds_done(run) + 2
            command.until(lambda target=target: rounds_done(run) >= target)
            blow(command, run)
        assert rounds_done(run) < settings["federation.rounds"]
    forks.sitefold(*arguments, "--resume", cwd=tmp_path, env=env)
    reference = federate(tmp_path / "reference", settings, job)
    assert_same_bits(run, reference)
    assert [(r["round"], r["global"]) for r in metrics(run)] == [(r["round"], r["global"]) for r in metrics(reference)]
    assert not events(run, "fault")
    assert not list(run.glob("checkpoints/.*"))
    assert not (tmp_path / "home/.nvflare").exists()
