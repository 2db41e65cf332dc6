"""Each strategy against its paper's equations, written out again in fp64."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from data_support import read, whole
from sitefold.algorithms import median
from sitefold.algorithms.base import make_strategy
from sitefold.algorithms.scaffold import Scaffold
from sitefold.algorithms.update_steps import UP, Chain
from sitefold.algorithms.updates import CheckedUpdate, check_size, check_tensors
from sitefold.config.schema import Data, FederationSettings, Settings, Train
from sitefold.errors import BadUpdate, InputError
from sitefold.tensors import Update

SEEDS = st.integers(0, 2**31)
SAMPLES = st.lists(st.integers(1, 100_000), min_size=1, max_size=6)
SERVER_OPTIMIZERS = ["momentum", "nesterov", "adam", "yogi"]
EVERY_STRATEGY = [
    *({"strategy": name} for name in ("fedavg", "fedprox", "scaffold", "median")),
    *({"strategy": "fedopt", "server_optimizer": name} for name in SERVER_OPTIMIZERS),
    {"strategy": "fedopt", "max_update_norm": 0.5},
]


def make(**settings):
    federation = FederationSettings(**settings)
    strategy = make_strategy(Settings(federation=federation), ["w"])
    strategy.chain = Chain(UP, federation, ["w"])
    return strategy


def site_control(server, own, momentum):
    control = Scaffold([], Settings(train=Train(momentum=momentum)))
    return control, control.correction(server, own)[1]


def random_weights(rng):
    return {"w": torch.tensor(rng.normal(size=(3, 4))).float(), "mean": torch.tensor(rng.normal(size=5)).float()}


def random_updates(rng, samples):
    return [
        Update(f"site-{index}", count, random_weights(rng), {"w": random_weights(rng)["w"]})
        for index, count in enumerate(samples)
    ]


def play(strategy, weights, updates):
    checked = [CheckedUpdate(**vars(update), norms=check_tensors(update.delta, weights)) for update in updates]
    for update in strategy.chain.review(checked, weights):
        strategy.add(update)
    return strategy.finish(weights)


def stacked(updates, key):
    return np.stack([update.delta[key].double().numpy() for update in updates])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


@given(SEEDS, SAMPLES, st.sampled_from(["fedavg", "fedprox"]))
def test_fedavg_is_the_weighted_mean_of_the_sites_models(seed, samples, name):
    rng, strategy = np.random.default_rng(seed), make(strategy=name)
    weights = random_weights(rng)
    for _ in range(3):
        updates = random_updates(rng, samples)
        expected = {key: np.average(w.numpy() + stacked(updates, key), 0, samples) for key, w in weights.items()}
        weights = play(strategy, weights, updates)
        for key in weights:
            close(weights[key], expected[key])


@given(SEEDS, SAMPLES, st.sampled_from(["adam", "yogi"]))
def test_adaptive_fedopt_follows_reddi_and_only_averages_buffers(seed, samples, name):
    rng, strategy = np.random.default_rng(seed), make(strategy="fedopt", server_optimizer=name, server_lr=0.1)
    weights = random_weights(rng)
    x, buffer, m, v = weights["w"].double().numpy(), weights["mean"].double().numpy(), 0, 1e-3**2
    for _ in range(5):
        updates = random_updates(rng, samples)
        d = np.average(stacked(updates, "w"), 0, samples)
        m = 0.9 * m + 0.1 * d
        v = 0.99 * v + 0.01 * d**2 if name == "adam" else v - 0.01 * d**2 * np.sign(v - d**2)
        x = x + 0.1 * m / (np.sqrt(v) + 1e-3)
        buffer = buffer + np.average(stacked(updates, "mean"), 0, samples)
        weights = play(strategy, weights, updates)
        close(weights["w"], x)
        close(weights["mean"], buffer)


@given(SEEDS, SAMPLES, st.sampled_from([("momentum", 1.0), ("nesterov", 0.7)]))
def test_fedopt_with_momentum_is_sgd_on_the_negative_mean_delta(seed, samples, case):
    name, usual_lr = case
    rng, strategy = np.random.default_rng(seed), make(strategy="fedopt", server_optimizer=name)
    weights = random_weights(rng)
    x = weights["w"].double()
    optimizer = torch.optim.SGD([x], usual_lr, momentum=0.9, nesterov=name == "nesterov")
    for _ in range(5):
        updates = random_updates(rng, samples)
        x.grad = -torch.tensor(np.average(stacked(updates, "w"), 0, samples))
        optimizer.step()
        weights = play(strategy, weights, updates)
        close(weights["w"], x)


@given(SEEDS, SAMPLES, st.sampled_from([1, 2**24]))
def test_median_matches_numpy_whole_and_in_slices(seed, samples, stacked_elements):
    rng, strategy = np.random.default_rng(seed), make(strategy="median")
    weights = random_weights(rng)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(median, "STACKED_ELEMENTS", stacked_elements)
        for _ in range(3):
            updates = random_updates(rng, samples)
            expected = {key: w.numpy() + np.median(stacked(updates, key), 0) for key, w in weights.items()}
            weights = play(strategy, weights, updates)
            for key in weights:
                close(weights[key], expected[key])


@pytest.mark.parametrize("name", ["fedavg", "median"])
def test_huge_finite_deltas_do_not_overflow(name):
    updates = [Update(site, 50_000, {"w": torch.tensor([3e38])}) for site in "ab"]
    close(play(make(strategy=name), {"w": torch.zeros(1)}, updates)["w"], [3e38])


@pytest.mark.parametrize("settings", EVERY_STRATEGY, ids=str)
def test_buffers_keep_their_type_and_their_infinities(settings):
    weights = {
        "w": torch.zeros(1),
        "counter": torch.tensor(2**60),
        "small": torch.tensor([250, 5], dtype=torch.uint8),
        "flags": torch.tensor([True, False, True]),
        "mask": torch.tensor([-torch.inf, 0]),
        "empty": torch.zeros(0, 3),
    }
    still = {"w": torch.zeros(1), "mask": torch.zeros(2), "empty": torch.zeros(0, 3)}
    moved = {"small": torch.tensor([9, -2]), "flags": torch.tensor([-1, 1, 0])}
    updates = [
        Update(site, 1, still | moved | {"counter": torch.tensor(2**25 + steps)}, {"w": torch.zeros(1)})
        for site, steps in (("a", 2), ("b", 3), ("c", 3))
    ]
    after = play(make(**settings), weights, updates)
    assert {key: (t.dtype, t.shape) for key, t in after.items()} == {k: (t.dtype, t.shape) for k, t in weights.items()}
    assert after["counter"].item() == 2**60 + 2**25 + 3
    assert after["small"].tolist() == [255, 3]
    assert after["flags"].tolist() == [False, True, True]
    assert after["mask"].tolist() == [-torch.inf, 0]


@pytest.mark.parametrize("settings", EVERY_STRATEGY, ids=str)
def test_a_resumed_strategy_gives_the_same_bits_and_inputs_stay_untouched(settings):
    rng = np.random.default_rng(0)
    unbroken, weights = make(**settings), random_weights(rng)
    for _ in range(4):
        resumed = make(**settings)
        resumed.load_state_dict(load(save(unbroken.state_dict())))
        updates = random_updates(rng, [3, 7])
        before = save(weights), save(updates[0].delta)
        after = play(unbroken, weights, updates)
        assert (save(weights), save(updates[0].delta)) == before
        assert save(play(resumed, weights, updates)) == save(after)
        assert save(resumed.broadcast()) == save(unbroken.broadcast())
        weights = after


def train_site(start, target, offset, lrs, momentum):
    """SGD on |w - target|^2 / 2, with the correction. Returns the delta and each step's own gradient."""
    w, gradients = start.clone(), []
    optimizer = torch.optim.SGD([w], lr=1.0, momentum=momentum)
    for lr in lrs:
        optimizer.param_groups[0]["lr"] = lr
        gradients.append(w - target)
        w.grad = gradients[-1] + offset.get("w", 0)
        optimizer.step()
    return {"w": w - start}, torch.stack(gradients)


@given(SEEDS, st.lists(st.floats(0.01, 0.2), min_size=1, max_size=8), st.sampled_from([0.0, 0.5, 0.9]))
def test_a_sites_control_is_its_mean_gradient_weighted_by_each_steps_effect(seed, lrs, momentum):
    start, target, server, own = torch.tensor(np.random.default_rng(seed).normal(size=(4, 6)))
    control, offset = site_control({"w": server}, {"w": own}, momentum)
    delta, gradients = train_site(start, target, offset, lrs, momentum)
    effects = [sum(lr * momentum**later for later, lr in enumerate(lrs[step:])) for step in range(len(lrs))]
    change, new = control.after_training(delta, lrs)
    close(offset["w"], server - own)
    close(new["w"], np.average(gradients, 0, effects))
    close(change["w"], new["w"] - own)
    assert list(new) == list(change) == ["w"]


@pytest.mark.parametrize("lrs", [[], [0.0, 0.0]])
def test_a_site_that_did_not_move_keeps_its_control(lrs):
    control, _ = site_control({"w": torch.ones(2)}, {"w": torch.full((2,), 3.0)}, 0.9)
    change, new = control.after_training({"w": torch.zeros(2)}, lrs)
    assert (new["w"].tolist(), change["w"].tolist()) == ([3, 3], [0, 0])


@given(SEEDS, st.lists(st.sets(st.sampled_from("abcd"), min_size=1), min_size=2, max_size=6))
def test_scaffold_follows_the_paper_with_absent_and_late_sites(seed, rounds):
    rng, samples, known = np.random.default_rng(seed), {"a": 10, "b": 30, "c": 5, "d": 80}, {}
    targets = {site: torch.tensor(rng.normal(size=3)).float() for site in samples}
    strategy, weights, own = make(strategy="scaffold"), {"w": torch.zeros(3)}, {}
    x, controls = np.zeros(3), {site: np.zeros(3) for site in samples}
    for present in map(sorted, rounds):
        c = np.average([controls[site] for site in known], 0, list(known.values())) if known else np.zeros(3)
        known.update({site: samples[site] for site in present})
        close(strategy.broadcast().get("w", np.zeros(3)), c)
        ends, updates = [], []
        for site in present:
            y = x
            for _ in range(4):
                y = y - 0.1 * (y - targets[site].numpy() - controls[site] + c)
            controls[site] = controls[site] - c + (x - y) / (4 * 0.1)
            ends.append(y)

            control, offset = site_control(strategy.broadcast(), own.get(site, {}), 0.0)
            delta, _ = train_site(weights["w"], targets[site], offset, [0.1] * 4, 0.0)
            change, own[site] = control.after_training(delta, [0.1] * 4)
            updates.append(Update(site, samples[site], delta, change))
        x = np.average(ends, 0, [samples[site] for site in present])
        weights = play(strategy, weights, updates)
        close(weights["w"], x)


@given(SEEDS, SAMPLES, st.floats(0.1, 6))
def test_the_cap_scales_each_update_down_to_the_limit(seed, samples, limit):
    rng = np.random.default_rng(seed)
    weights, updates = random_weights(rng), random_updates(rng, samples)
    capped = [delta * min(1, limit / np.linalg.norm(delta)) for delta in stacked(updates, "w")]
    after = play(make(max_update_norm=limit), weights, updates)
    close(after["w"], weights["w"].numpy() + np.average(capped, 0, samples))


@pytest.mark.parametrize("key", ["w", "mean"])
@pytest.mark.parametrize("honest_sites", [0, 1, 4])
def test_the_cap_holds_against_the_largest_floats(key, honest_sites):
    zeros = {"w": torch.zeros(10_000), "mean": torch.zeros(10_000)}
    updates = [Update("bad", 1, zeros | {key: torch.full((10_000,), 3e38)}), *[Update("good", 1, zeros)] * honest_sites]
    after = play(make(max_update_norm=1e-4), zeros, updates)
    assert after[key].norm().item() == pytest.approx(1e-4 / len(updates), rel=1e-4)


def test_the_cap_lets_honest_statistics_move_and_keeps_variances_positive():
    weights = {"w": torch.zeros(1), "bn.running_var": torch.tensor([1.0, 0.01])}
    honest = Update("good", 1, {"w": torch.tensor([0.5]), "bn.running_var": torch.tensor([500.0, 0])})
    garbage = Update("bad", 1, {"w": torch.tensor([0.5]), "bn.running_var": torch.tensor([0, -1e30])})
    after = play(make(max_update_norm=1.0), weights, [honest] * 4 + [garbage])
    close(after["w"], [0.5])
    close(after["bn.running_var"], [401, 0.008])


@pytest.fixture
def own_strategies(tmp_path, monkeypatch):
    (tmp_path / "own_strategies.py").write_text(
        "from sitefold import Strategy\n"
        "class Unfinished(Strategy):\n"
        "    def add(self, update): self.last = update\n"
        "class Last(Unfinished):\n"
        "    def finish(self, weights): return {key: weights[key] + self.last.delta[key] for key in weights}\n"
        "class Unrelated: pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_strategies", None)


def test_a_users_strategy_runs_inside_the_cap(own_strategies):
    updates = [Update("a", 1, {"w": torch.ones(2)}), Update("b", 1, {"w": torch.tensor([30.0, 40.0])})]
    close(play(make(strategy="own_strategies:Last", max_update_norm=5.0), {"w": torch.zeros(2)}, updates)["w"], [3, 4])


@pytest.mark.parametrize(("name", "cause"), [("Unrelated", "subclass"), ("Unfinished", r"define finish\(\)")])
def test_a_class_that_is_no_strategy_is_refused(own_strategies, name, cause):
    with pytest.raises(InputError, match=cause):
        make(strategy=f"own_strategies:{name}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"w": None}, "missing tensors: 'w'"),
        ({"more\n": torch.zeros(1)}, r"extra tensors: 'more\\n'"),
        ({"w": torch.zeros(1)}, "w has the wrong shape"),
        ({"w": torch.zeros(99).half()}, "w has the wrong type"),
        ({"w": [0.0] * 99}, "w has the wrong type"),
        ({"flag": torch.tensor(True)}, "flag has the wrong type"),
        ({"w": torch.zeros(99).index_fill(0, torch.tensor(50), torch.nan)}, "w holds NaN"),
        ({"w": torch.zeros(99).index_fill(0, torch.tensor(98), -torch.inf)}, "w holds infinity"),
    ],
)
def test_a_bad_update_is_refused_with_its_cause(change, cause):
    like = {"w": torch.zeros(99), "flag": torch.tensor(True), "empty": torch.zeros(0)}
    good = {"w": torch.full((99,), 3e38), "flag": torch.tensor(-1), "empty": torch.zeros(0)}
    check_tensors(good, like)
    with pytest.raises(BadUpdate, match=cause):
        check_tensors({key: tensor for key, tensor in (good | change).items() if tensor is not None}, like)


def test_a_message_larger_than_a_whole_update_is_refused():
    like = [torch.zeros(1_000_000), torch.zeros(1_000_000, dtype=torch.bool)]
    check_size(12_100_000, like)
    with pytest.raises(BadUpdate, match="14,000,000 bytes"):
        check_size(14_000_000, like)


def digits_accuracy(garbage, **settings):
    """Of a linear model after 20 rounds over five sites. The last site may send finite garbage."""
    site = whole(Data(name="digits"))
    train, test = read(site.train), read(site.test)
    strategy, weights, rng = make(**settings), {"w": torch.zeros(64, 10)}, torch.Generator().manual_seed(0)
    for _ in range(20):
        updates = []
        for index in range(5):
            pixels, labels, w = train.inputs[0][index::5].flatten(1), train.labels[index::5], weights["w"]
            for _ in range(10):
                w = w - 0.3 * pixels.T @ ((pixels @ w).softmax(1) - torch.eye(10)[labels]) / len(labels)
            delta = 100 * torch.randn(64, 10, generator=rng) if garbage and index == 4 else w - weights["w"]
            updates.append(Update(f"site-{index}", len(labels), {"w": delta}))
        weights = play(strategy, weights, updates)
    return ((test.inputs[0].flatten(1) @ weights["w"]).argmax(1) == test.labels).float().mean()


def test_the_median_and_the_cap_withstand_the_garbage_that_ruins_fedavg():
    clean = digits_accuracy(garbage=False)
    assert clean > 0.9
    assert digits_accuracy(garbage=True) < 0.5
    assert digits_accuracy(garbage=True, strategy="median") > clean - 0.03
    assert digits_accuracy(garbage=True, max_update_norm=0.5) > clean - 0.03
