"""`federation.weighting`, from the setting to the saved model."""

import math

import pytest
import torch
from safetensors.torch import load_file

from commands import weights
from in_memory import federate
from sitefold.errors import InputError
from sitefold.protocol.messages import EXTRA

CLAIMED = {"site-1": 901, "site-2": 99}
WEIGHT = {"samples": lambda n: n, "sqrt": math.sqrt, "equal": lambda n: 1}


def run_with_uneven_sites(out, settings, resume=False):
    """What each site sent in the last round."""
    sent = {}

    def claim(site, task, reply):
        if task.kind == "train":
            reply.fields["training"]["samples"], sent[site] = CLAIMED[site], reply.tensors

    federate(out, settings, tamper=claim, resume=resume)
    return sent


@pytest.mark.parametrize(
    ("weighting", "more"),
    [
        *((weighting, {"strategy": name}) for weighting in WEIGHT for name in ("fedavg", "scaffold")),
        ("equal", {"strategy": "fedprox"}),
        ("sqrt", {"strategy": "fedopt"}),
        ("sqrt", {"max_update_norm": 1e-3}),
    ],
)
def test_a_round_moves_the_model_by_the_weighted_mean(tmp_path, weighting, more):
    federation = {"rounds": 1, "weighting": weighting} | more
    sent = run_with_uneven_sites(tmp_path, {f"federation.{key}": value for key, value in federation.items()})
    share = {site: WEIGHT[weighting](n) / sum(map(WEIGHT[weighting], CLAIMED.values())) for site, n in CLAIMED.items()}
    if cap := more.get("max_update_norm"):
        share = {site: share[site] * cap / math.hypot(*(t.norm() for t in sent[site].values())) for site in sent}
    start, end = load_file(tmp_path / "checkpoints/start.safetensors"), weights(tmp_path)
    for key in start:
        torch.testing.assert_close(
            end[key], start[key] + sum(share[site] * sent[site][key] for site in sent), rtol=0, atol=1e-7
        )
    if more.get("strategy") == "scaffold":
        state = load_file(tmp_path / "checkpoints/round-000001.safetensors")
        total = sum(state[f"strategy/samples/{site}"] for site in sent).item()
        for key in start:
            mean = sum(share[site] * sent[site][EXTRA + key] for site in sent)
            torch.testing.assert_close(state[f"strategy/sum/{key}"] / total, mean)


def test_scaffold_resumes_exactly_with_weights_that_are_not_whole(tmp_path):
    settings = {"federation.strategy": "scaffold", "federation.weighting": "sqrt", "train.schedule": "constant"}
    run_with_uneven_sites(tmp_path / "whole", settings)
    run_with_uneven_sites(tmp_path / "broken", settings | {"federation.rounds": 1})
    run_with_uneven_sites(tmp_path / "broken", settings, resume=True)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_the_median_refuses_it(tmp_path):
    with pytest.raises(InputError, match="counts each site once"):
        federate(tmp_path, {"federation.strategy": "median", "federation.weighting": "sqrt"})
