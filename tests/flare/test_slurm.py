"""A real Slurm of two nodes: a site under NVFlare's own launcher, and `sitefold train` under `srun`."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch

from commands import BIN, Command, events, flags, metrics, result, weights
from in_memory import QUICK, federate
from job_folders import write_job
from sitefold.flare.deployment import Admin
from sitefold.flare.provisioning import SERVER, Kits, provision
from sitefold.processes import ProcessTree, reserve_port
from slurm_cluster import Slurm, running_slurm

pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("slurm")]
SETTINGS = QUICK | {"train.optimizer": "sgd", "train.lr": 0.05, "data.limit": 124, "train.batch_size": 20}
LOSS_THAT_KILLS_THE_SECOND_NODE_ONCE = """
import itertools, os, signal
from torch.nn.functional import cross_entropy

steps = itertools.count(1)

def loss(outputs, labels):
    if os.environ.get("NVFL_NODE_RANK") == "1" and outputs.requires_grad and next(steps) == 6:
        os.kill(os.getpid(), signal.SIGKILL)  # in round 2; its next life has only the four steps of round 3
    return cross_entropy(outputs, labels)
"""


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as cluster:
        yield cluster


@dataclass
class Deployment:
    slurm: Slurm
    kits: Kits

    def run(self, folder, settings, code=None):
        """The job is submitted while Slurm starts nothing."""
        job = write_job(folder / "job", SETTINGS | settings, "starter", code)
        nodes = {"site-1": {"slurm": {"nodes": 2, "additional_node_command": "sitefold node"}}}
        meta = json.loads((job / "meta.json").read_text()) | {"launcher_spec": nodes}
        (job / "meta.json").write_text(json.dumps(meta))
        for site in ("site-1", "site-2"):
            Command("sitefold", "site", "approve", self.kits.root / site, job, cwd=folder).finish()
        self.slurm.let_jobs_start(False)
        return Command("sitefold", "run", job, "--on", self.kits.admin, "--sites", 2, "--out", "run", cwd=folder)

    def log(self, site, run, name="site.log"):
        return (self.kits.root / site / "sitefold" / result(run)["id"] / name).read_text()


@pytest.fixture(scope="module")
def deployment(slurm, tmp_path_factory):
    """site-1 has the scheduler, and site-2 is a plain site."""
    folder = tmp_path_factory.mktemp("slurm").resolve()
    with ProcessTree() as tree, reserve_port() as server, reserve_port() as parent, reserve_port() as nodes:
        kits = provision(folder, ["site-1", "site-2"], server.getsockname()[1])
        launcher = {
            "sandbox": "none",
            "python_path": str(BIN / "python"),
            "setup": f"export PATH={BIN}:/usr/bin:/bin GLOO_SOCKET_IFNAME=lo SLURM_CONF={slurm.env['SLURM_CONF']}",
            "parent_host": "127.0.0.1",
            "internal_port": parent.getsockname()[1],
            "multi_node_port_range": [nodes.getsockname()[1]] * 2,
            "poll_interval": 0.5,
        }
        (folder / "slurm.yaml").write_text(json.dumps({"runtime": "slurm", "job_launcher": launcher}))
        kit = kits.root / "site-1"
        prepare = ["deploy", "prepare", shutil.move(kit, folder), "--config", "slurm.yaml", "--output", kit]
        Command("python", "-m", "nvflare.cli", *prepare, cwd=folder, env={"HOME": folder}).finish()
        listener = kit / "local/comm_config.json"
        listener.write_text(listener.read_text().replace("0.0.0.0", "127.0.0.1"))
        for party in (SERVER, "site-1", "site-2"):
            kits.start(party, tree, folder / f"{party}.log", slurm.env)
        with Admin(kits.admin, 120) as admin:
            assert len(admin.wait_for_sites(lambda sites: len(sites) == 2, 120)) == 2
        yield Deployment(slurm, kits)


@pytest.mark.parametrize("tasks", [2, 3], ids=["a task a node", "a task a rank"])
def test_train_under_srun_gives_the_weights_of_one_rank(slurm, tmp_path, tasks):
    with reserve_port() as port:
        env = slurm.env | {"MASTER_PORT": port.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
        srun = [shutil.which("srun"), "--nodes=2", f"--ntasks={tasks}", "--kill-on-bad-exit"]
        output = Command(*srun, BIN / "sitefold", "train", "starter", *flags(SETTINGS), cwd=tmp_path, env=env).finish()
    (run,) = (tmp_path / "runs").iterdir()
    assert output.count("Final model") == 1
    assert result(run)["sites"]["local"]["ranks"] == tasks
    reference = federate(tmp_path / "reference", SETTINGS | {"federation.sites": 1}, "starter")
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=1e-5)


def test_a_site_of_two_nodes_waits_in_the_queue_and_outlasts_a_killed_rank(deployment, tmp_path):
    slurm, run = deployment.slurm, tmp_path / "run"
    settings = {"federation.min_sites": 1, "federation.site_timeout": 20, "model.loss": "killing:loss"}
    with deployment.run(tmp_path, settings, {"killing.py": LOSS_THAT_KILLS_THE_SECOND_NODE_ONCE}) as command:
        command.until(lambda: "site-1 has taken the job" in command.output)  # said once site_timeout has passed
        assert slurm.jobs() == ["PENDING"]
        slurm.let_jobs_start(True)
        command.finish()
    assert [(fault["site"], fault["round"]) for fault in events(run, "fault")] == [("site-1", 2)]
    assert [sorted(record["missed"]) for record in metrics(run)] == [[], ["site-1"], []]
    assert "On node 1: Rank 1 was ended by SIGKILL" in deployment.log("site-1", run)
    assert deployment.log("site-1", run).count("rank 0 of 2") == 2
    assert deployment.log("site-1", run, "node-1.log").count("rank 1 of 2") == 2
    assert "Has this machine to itself" in deployment.log("site-2", run)  # though its server is on localhost
    slurm.until(lambda: not slurm.jobs())
    slurm.until(lambda: slurm.ask("sacct", "-Xn", "--format=State")[-1:] == ["COMPLETED"])

    def away(site, task):
        return (site, task.kind, task.round) == ("site-1", "train", 2)

    reference = federate(tmp_path / "reference", SETTINGS | {"federation.min_sites": 1}, "starter", absent=away)
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=1e-5)


def test_a_site_that_never_leaves_the_queue_is_given_up(deployment, tmp_path):
    with deployment.run(tmp_path, {"federation.start_timeout": 1}) as command:
        output = command.finish(1)
    assert "site-1: its process had not started in time, as when it waits in a scheduler's queue" in output
    deployment.slurm.until(lambda: not deployment.slurm.jobs())
