"""Forked processes are as good as fresh ones, and none outlives its run."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import sitefold
from commands import Command, metrics, result
from in_memory import QUICK
from job_folders import NORMED_MODEL, write_job
from sitefold.config.job import open_job
from sitefold.flare.one_machine import modules_for_ranks, start_fork_servers
from sitefold.forking import FOR_FLARE, FOR_RANKS, Forked
from sitefold.processes import ProcessTree
from sitefold.runtime.devices import Placement
from sitefold.runtime.spec import SiteSpec
from sitefold.runtime.supervisor import SOCKET_NAME, RankProcesses, Supervisor

pytestmark = pytest.mark.xdist_group("forks")

PROBE = """
import json, os, random, signal, sys, tempfile, time

what = sys.argv[1]
if what == "facts":
    import numpy, threadpoolctl, torch
    from sitefold.rank import _start_afresh

    _start_afresh()
    ramp = torch.linspace(0.1, 1, 2**20)
    print(json.dumps({
        "draws": [torch.rand(1).item(), numpy.random.rand(), random.random()],
        "threads": torch.get_num_threads(),
        "blas": [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"],
        "bits": [ramp.sum().item(), (ramp.view(4, -1) @ ramp.view(-1, 4)).sum().item()],
        "places": [os.getcwd(), tempfile.gettempdir(), os.environ["CUDA_VISIBLE_DEVICES"], sys.stdin.read()],
        "path": sys.path,
    }))
elif what == "agent":
    import numpy
    from nvflare.fuel.f3.streaming.stream_utils import gen_stream_id
    from sitefold.flare.one_machine import speed_up_agent

    speed_up_agent()
    print(gen_stream_id(), numpy.random.rand())
elif what == "exit":
    sys.exit(3)
elif what == "signal":
    os.kill(os.getpid(), signal.SIGTERM)
elif what == "stay":
    if os.fork():  # as a loader's worker
        print(os.getpid())
    time.sleep(300)
"""


@pytest.fixture(scope="module")
def servers():
    with ProcessTree() as tree:
        yield start_fork_servers(open_job("digits_ddp", {"train.ranks": 1}), tree)


@pytest.fixture
def probe(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    logs = (tmp_path / f"{number}.log" for number in range(100))

    def start(tree, what, env, server=FOR_RANKS):
        log = next(logs)
        return tree.start_module(server, ["probe", what], log, env | {"PYTHONPATH": str(tmp_path)}, tmp_path), log

    return start


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def family(log):
    parent = psutil.Process(int(eventually(log.read_text)))
    return [parent, *parent.children()]


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(is_gone, processes)))


def test_a_forked_rank_is_like_a_fresh_one_and_draws_numbers_of_its_own(servers, probe, tmp_path):
    threads = str(os.cpu_count() + 1)
    env = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3"}
    env |= {"OPENBLAS_NUM_THREADS": "", "MALLOC_TRIM_THRESHOLD_": "0x20000"}  # their libraries do not mind
    with ProcessTree() as tree:
        started = [probe(tree, "facts", env | more) for more in (servers, servers, {})]
        assert [isinstance(child, Forked) for child, _ in started] == [True, True, False]
        assert [child.wait() for child, _ in started] == [0, 0, 0], started[0][1].read_text()
    first, second, fresh = (json.loads(log.read_text()) for _, log in started)
    assert all(one != other for one, other in zip(first.pop("draws"), second.pop("draws"), strict=True))
    del fresh["draws"]
    assert first == second == fresh
    command = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
    assert first["threads"] == int(subprocess.check_output(command, env=os.environ | env))


def test_agents_share_neither_noise_nor_the_numbers_of_their_messages(servers, probe):
    with ProcessTree() as tree:
        started = [probe(tree, "agent", servers, FOR_FLARE) for _ in range(2)]
        assert [child.wait() for child, _ in started] == [0, 0]
    first, second = (log.read_text().split() for _, log in started)
    assert len({*first, *second}) == 4


def test_a_run_takes_the_jobs_code_and_not_a_file_of_that_name_beside_its_caller(tmp_path, monkeypatch):
    settings = QUICK | {"federation.rounds": 1, "model.name": "namesake:build"}
    job = write_job(tmp_path / "job", settings, code={"namesake.py": "from beside import build"})
    (tmp_path / "beside.py").write_text(NORMED_MODEL)
    (tmp_path / "namesake.py").write_text("raise SystemExit('This is not part of the job.')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert sitefold.run(job, out="run", quiet=True).status == "completed"


@pytest.mark.parametrize(("what", "status"), [("exit", 3), ("signal", -signal.SIGTERM), ("nothing", 0)])
def test_its_end_is_told_as_by_popen(servers, probe, what, status):
    with ProcessTree() as tree:
        child, _ = probe(tree, what, servers, FOR_FLARE)
        assert isinstance(child, Forked)
        assert child.wait() == child.poll() == status


def test_closing_its_tree_ends_it_and_its_children_and_no_other(servers, probe):
    with ProcessTree() as lasting:
        other, _ = probe(lasting, "stay", servers)
        with ProcessTree() as tree:
            processes = family(probe(tree, "stay", servers)[1])
        assert len(processes) == 2 and not processes[0].is_running()
        assert are_gone(processes)
        assert other.poll() is None


def test_it_ends_when_whoever_asked_for_it_is_killed(servers, probe, tmp_path):
    code = """
import os, time
from sitefold.forking import FOR_RANKS, fork
kept = fork(FOR_RANKS, ["probe", "stay"], os.environ)
time.sleep(300)
"""
    with ProcessTree() as tree:
        owner = tree.start([sys.executable, "-c", code], tmp_path / "log", servers | {"PYTHONPATH": str(tmp_path)})
        processes = family(tmp_path / "log")
        owner.kill()
        assert are_gone(processes)


def test_an_agent_listens_before_its_ranks_start(tmp_path, monkeypatch):
    def connect_at_once(ranks, *_):
        with socket.socket(socket.AF_UNIX) as rank:
            answers.append(rank.connect_ex(str(ranks.scratch / SOCKET_NAME)))

    answers = []
    monkeypatch.setattr(RankProcesses, "start", connect_at_once)
    spec = SiteSpec(role="federated", site="north", table={}, app=tmp_path, folder=tmp_path)
    Supervisor(spec, Placement(1, [], 1)).close()
    assert answers == [0]


def test_without_its_server_a_process_starts_afresh_and_says_so(servers, probe, tmp_path):
    with ProcessTree() as tree:
        child, log = probe(tree, "exit", dict.fromkeys(servers, str(tmp_path)))
        assert child.wait() == 3
    assert "The fork server is gone, so probe starts afresh" in log.read_text()


def test_a_server_whose_imports_start_a_thread_forks_nothing(tmp_path):
    (tmp_path / "busy.py").write_text("import threading\nthreading.Timer(2, print).start()\n")
    with socket.socket(socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", "sitefold.forking", "busy"]
        done = subprocess.run(command, stdin=listener, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "neither survives a fork" in done.stderr


def test_what_is_imported_for_ranks_asks_nothing_of_cuda(tmp_path):
    job = write_job(tmp_path / "job", {"train.ranks": 1}, code={"own.py": "from torchvision import models"})
    assert modules_for_ranks(open_job("digits_ddp", {"train.ranks": 1})) == ["sitefold.rank"]
    modules = {*modules_for_ranks(open_job(job, {})), *modules_for_ranks(open_job("digits_ddp", {}))}
    assert modules == {"sitefold.rank", "torch._dynamo", "torchvision"}
    code = f"""
import torch
def watch(name, function):
    setattr(torch._C, name, lambda: print(name) or function())
for name in {{"_cuda_getDeviceCount", "_cuda_init"}} & vars(torch._C).keys():
    watch(name, getattr(torch._C, name))
import {", ".join(modules)}
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == ""


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["the command", pytest.param("its working process", marks=pytest.mark.lengthy)])
def test_the_stock_command_forks_its_sites_and_leaves_none_when_killed(tmp_path, victim):
    write_job(tmp_path / "job", QUICK | {"federation.rounds": 1000})
    run = tmp_path / "run"
    with Command("nvflare", "simulator", "job", cwd=tmp_path, env={"SITEFOLD_OUT": run}) as command:
        command.until(lambda: len(metrics(run)) >= 2)
        ranks = command.until(lambda: [one for one in command.processes() if one.name() == "rank"])
        assert len(ranks) == 1  # the site that had its turn has given its device back
        top = psutil.Process(command.process.pid)
        manager, working = sorted(top.children(), key=lambda child: child.pid)
        (top if victim == "the command" else working).kill()
        # Left by NVFlare itself, whatever the job.
        eventually(lambda: set(command.processes()) <= {manager})
        assert "afresh" not in command.output
    assert result(run)["status"] == ("interrupted" if victim == "the command" else "running")
