"""A new task, metric, algorithm or update step is one class and one line in a table."""

import sys
from types import SimpleNamespace

import pytest
import torch

from commands import assert_same_bits, result, weights
from in_memory import federate
from job_folders import write_own_job
from sitefold.algorithms.base import Algorithm, ClientAlgorithm, UpdateStep
from sitefold.algorithms.chain import DOWN, UP
from sitefold.algorithms.fedavg import FedAvg
from sitefold.config.schema import ALGORITHMS
from sitefold.metrics.base import Metric
from sitefold.metrics.catalog import METRICS
from sitefold.runs.events import describe_score
from sitefold.tasks import catalog
from sitefold.tasks.base import WeightedSum
from sitefold.tasks.regress import Regress


def test_a_metric_that_is_no_mean_reaches_the_result_the_report_and_the_display(tmp_path, monkeypatch):
    class TopScore(Metric):
        tasks, size, percent = ("classify",), 1, True

        def update(self, scores, labels):
            return scores.softmax(1).max().reshape(1)

        def merge(self, first, second):
            return max(first, second)

        def compute(self, state):
            return state[0]

    monkeypatch.setitem(METRICS, "top", TopScore())
    stored = result(federate(tmp_path))
    top = stored["final"]["top"]
    assert top == max(site["score"]["top"] for site in stored["sites"].values())
    assert f"top {top:.2%}" in describe_score(stored["final"])
    assert f"{top:.1%}" in (tmp_path / "report.html").read_text()


def test_a_task_brings_its_loss(tmp_path, monkeypatch):
    class Shrink(Regress):
        def built_in_loss(self, scores, labels):
            return WeightedSum(scores.square().sum(), scores.numel())

    monkeypatch.setitem(catalog.TASKS, "classify", Shrink)
    job, mine = write_own_job(tmp_path / "job", "")
    run, model = federate(tmp_path / "run", job=job), mine.build(3)
    model.load_state_dict(weights(run))
    expected = model(mine.load(None, False).tensors[0]).square().mean().item()
    assert abs(result(run)["final"]["loss"] - expected) < 1e-6


def test_an_algorithm_brings_both_halves(tmp_path, monkeypatch):
    class Counting(ClientAlgorithm):
        keeps = "count/"

        def correction(self, sent, kept):
            self.count = kept.get("rounds", torch.tensor(0.0)) + 1
            return 0.0, {}

        def finish(self, delta, lrs):
            return {key: self.count.expand_as(moved).clone() for key, moved in delta.items()}, {"rounds": self.count}

    class Adding(FedAvg):
        def step(self, key, weight):
            return self.updates[0].extra[key] / 100

    algorithm = Algorithm(lambda parameters, _: Adding(parameters), Counting, sends_extras=True)
    monkeypatch.setitem(sys.modules, "sitefold.algorithms.counting:it", SimpleNamespace(ALGORITHM=algorithm))
    monkeypatch.setitem(ALGORITHMS, "counting:it", {})  # with a colon, since the settings have read the table already
    run = federate(tmp_path / "run", {"federation.strategy": "counting:it"}, write_own_job(tmp_path / "job", "")[0])
    torch.testing.assert_close(weights(run)["bias"], weights(run, "checkpoints/start")["bias"] + 0.06)


@pytest.mark.parametrize("broadcast", ["none", "int8"])
def test_steps_are_undone_in_reverse_both_ways(tmp_path, monkeypatch, broadcast):
    def marking(mark):
        class Mark(UpdateStep):
            def encode(self, tensors):
                return {key + mark: -tensor for key, tensor in tensors.items()}, {}

            def decode(self, wire, like):
                return {key.removesuffix(mark): -wire[key] for key in wire}

        return Mark

    settings = {"federation.broadcast_compression": broadcast}
    plain, seen = federate(tmp_path / "plain", settings), set()
    for way in (UP, DOWN):
        for mark in "!?":
            monkeypatch.setitem(way, marking(mark), lambda _: True)
    run = federate(tmp_path / "run", settings, tamper=lambda s, t, reply: seen.update(reply.tensors, reply.received))
    packed = [".values", ".scales", ".hashes"] * (broadcast == "int8")
    assert seen == {f"{key}!?" for key in [*weights(run), *packed]}
    assert_same_bits(run, plain)
