"""`sitefold train`, with ranks of its own and under other launchers; users' scripts; a site of two nodes."""

import pytest
import torch

from commands import ROOT, TORCHRUN, Command, assert_same_bits, events, flags, metrics, result, sitefold, weights
from in_memory import QUICK, federate
from job_folders import DYING_LOSS, NORMED_MODEL, write_job
from sitefold.processes import reserve_port
from sitefold.runs.folder import read_lines

# 61 samples in batches of 20 end each epoch with 1, fewer than the ranks.
EXACT = {"data.limit": 61, "data.augment": True, "train.batch_size": 20, "train.steps": 10, "federation.rounds": 2}
EXACT |= {"train.optimizer": "sgd", "train.lr": 0.05, "train.device": "cpu"}


def assert_as_one_rank(run, tmp_path):
    """Within 1e-5 after 20 steps, and each test sample scored once."""
    reference = tmp_path / "one rank"
    # The seed of a site's order comes from its place, so one site of one is the local run.
    federate(reference, EXACT | {"federation.sites": 1}, "starter")
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=1e-5)
    for key in ("samples", "accuracy", "loss"):
        assert result(run)["final"][key] == pytest.approx(result(reference)["final"][key], abs=1e-5)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.lengthy)])
def test_several_ranks_give_the_weights_of_one(tmp_path, ranks):
    output = sitefold("train", "starter", "--out", "run", cwd=tmp_path, settings=EXACT | {"train.ranks": ranks})
    assert result(tmp_path / "run")["sites"]["local"]["ranks"] == ranks
    assert all(word in output for word in ("loss", "lr 0.05", "epoch", "samples/s"))
    assert_as_one_rank(tmp_path / "run", tmp_path)


@pytest.mark.lengthy
def test_two_ranks_under_torchrun_give_the_weights_of_one(tmp_path):
    output = Command(*TORCHRUN, "-m", "sitefold", "train", "starter", *flags(EXACT), cwd=tmp_path).finish()
    (run,) = (tmp_path / "runs").iterdir()
    assert output.count("Final model") == 1
    assert result(run)["sites"]["local"]["ranks"] == 2
    assert_as_one_rank(run, tmp_path)


@pytest.mark.lengthy
def test_the_deepspeed_launcher_trains_boolops_with_its_state_split(tmp_path):
    with reserve_port() as port:
        launcher = [
            "deepspeed",
            "--num_accelerators",
            2,
            "--master_port",
            port.getsockname()[1],
            "--module",
            "sitefold",
        ]
        settings = {"train.precision": "fp16", "train.device": "cpu"}
        output = Command(*launcher, "train", "boolops_zero1", "--out", "run", *flags(settings), cwd=tmp_path).finish()
    stored = result(tmp_path / "run")
    assert (stored["final"]["accuracy"], stored["final"]["samples"]) == (1, 12)
    assert output.count("cannot do fp16") == 1
    assert stored["sites"]["local"]["precision"] in ("bf16", "fp32")
    half = sum(tensor.numel() for tensor in weights(tmp_path / "run").values()) / 2
    for rank in stored["sites"]["local"]["optimizer_elements"]:
        assert rank == pytest.approx(dict.fromkeys(("master", "momentum", "variance"), half), abs=4)


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param({"train.ranks": 1}, marks=pytest.mark.slow),
        pytest.param({"train.engine": "deepspeed", "deepspeed.zero_stage": 2}, marks=pytest.mark.lengthy),
    ],
    ids=["ddp", "zero2"],
)
def test_a_killed_run_goes_on_from_the_middle_of_an_epoch(tmp_path, setup, forks):
    settings = {"train.steps": 90, "train.checkpoint_every": 7, "train.log_every": 10, "federation.rounds": 1}
    settings |= {"train.optimizer": "adam", "train.lr": 0.003, "train.schedule": "cosine", "train.threads": 1}
    settings |= {"model.name": "normed:build", "model.loss": "dying:loss", "data.augment": True, "train.device": "cpu"}
    write_job(tmp_path / "job", settings | setup, code={"normed.py": NORMED_MODEL, "dying.py": DYING_LOSS})
    assert "SIGKILL" in forks.sitefold("train", "job", cwd=tmp_path, env={"LAST_STEP": 25}, status=1)
    (run,) = (tmp_path / "runs").iterdir()
    forks.sitefold("train", "job", "--resume", cwd=tmp_path)
    assert "Going on from the checkpoint after step 21" in (run / "sites/local/site.log").read_text()
    forks.sitefold("train", "job", "--out", "unbroken", cwd=tmp_path)
    assert_same_bits(run, tmp_path / "unbroken")
    assert [log["step"] for log in read_lines(run / "logs/steps.jsonl")[0]] == list(range(10, 100, 10))


@pytest.mark.slow
def test_a_crash_in_a_further_rank_is_shown(tmp_path, forks):
    loss = "import os\n\ndef loss(outputs, labels):\n    return outputs.mean() * (1 // (1 - int(os.environ['RANK'])))\n"
    write_job(tmp_path / "job", {"model.loss": "mine:loss"}, code={"mine.py": loss})
    output = forks.sitefold("train", "job", "--out", "run", cwd=tmp_path, status=1)
    assert 'mine.py", line 4, in loss' in output
    assert result(tmp_path / "run")["status"] == "failed"


@pytest.mark.lengthy
@pytest.mark.parametrize("job", ["script_ddp", "script_deepspeed"])
def test_a_users_script_is_federated(tmp_path, job):
    settings = {"federation.rounds": 3, "sites.site-1.train.ranks": 1, "federation.compression": "int8"}
    script = (ROOT / "jobs" / job / "app/custom/train.py").read_text() + "    open('ended', 'w').close()\n"
    write_job(tmp_path / "job", settings, job, {"train.py": script})
    sitefold("run", "job", "--out", "run", cwd=tmp_path)
    assert (tmp_path / "ended").exists()
    stored = result(tmp_path / "run")
    assert stored["final"]["samples"] == 600
    assert stored["final"]["accuracy"] > 0.9
    assert [(site["ranks"], site["train_samples"]) for site in stored["sites"].values()] == [(1, 1500), (2, 1500)]
    assert len(metrics(tmp_path / "run")) == 3


@pytest.mark.lengthy
@pytest.mark.parametrize("job", ["script_ddp", "script_deepspeed"])
def test_a_users_script_still_runs_alone_and_adds_five_lines(tmp_path, job):
    script = ROOT / "jobs" / job / "app/custom/train.py"
    assert sum(line.endswith("# +") for line in script.read_text().splitlines()) == 5
    assert Command(*TORCHRUN, script, cwd=tmp_path).finish().count("'samples': 600") == 2


@pytest.mark.lengthy
def test_a_site_spans_two_nodes(tmp_path):
    with reserve_port() as port:
        nodes = {"train.nodes": 2, "train.rendezvous": f"127.0.0.1:{port.getsockname()[1]}"}
        arguments, env = flags(QUICK | EXACT | nodes), {"GLOO_SOCKET_IFNAME": "lo"}
        with Command("sitefold", "join", "starter", "--node", 1, *arguments, cwd=tmp_path, env=env) as second:
            sitefold("run", "starter", "--sites", 1, "--out", "run", *arguments, cwd=tmp_path, env=env)
            assert "rank 1 of 2" in second.finish()
    assert result(tmp_path / "run")["sites"]["site-1"]["ranks"] == 2
    assert not events(tmp_path / "run", "fault")
    assert_as_one_rank(tmp_path / "run", tmp_path)


@pytest.mark.lengthy
def test_resnet50_takes_a_real_step_on_photographs(tmp_path, real_data):
    settings = {"data.path": str(real_data("photos")), "data.limit": 4, "train.batch_size": 4, "train.ranks": 1}
    sitefold("train", "imagenet_resnet50", "--out", "run", cwd=tmp_path, settings=settings | {"federation.rounds": 1})
    site = result(tmp_path / "run")["sites"]["local"]
    assert (site["engine"], site["precision"], metrics(tmp_path / "run")[0]["sites"]["local"]["steps"]) == (
        "deepspeed",
        "bf16",
        1,
    )
    start = weights(tmp_path / "run", "checkpoints/start")
    assert not torch.equal(weights(tmp_path / "run")["conv1.weight"], start["conv1.weight"])
