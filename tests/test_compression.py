import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from sitefold.errors import BadUpdate
from sitefold.settings.schema import Federation
from sitefold.strategies.compression import decode, encode
from sitefold.strategies.validate import check_tensors

INT8, TOPK = Federation(compression="int8"), Federation(compression="topk")
each_codec = pytest.mark.parametrize("federation", [INT8, TOPK], ids=["int8", "topk"])
LENET = [(6, 3, 5, 5), (6,), (16, 6, 5, 5), (16,), (120, 400), (120,), (84, 120), (84,), (10, 84), (10,)]
SEEDS = st.integers(0, 2**31)
SHAPES = st.lists(st.sampled_from([(), (0,), (7,), (256,), (3, 100), (2**15,), (200, 201)]), max_size=4).map(
    lambda shapes: [*shapes, (5,)]
)


def random_delta(shapes, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return {f"p{index}": torch.randn(shape, generator=generator) * scale for index, shape in enumerate(shapes)}


def flat(tensors):
    return torch.cat([tensors[key].reshape(-1) for key in sorted(tensors)])


def receive(wire, like, parameters, federation):
    delta = decode(load(save(wire)), like, parameters, federation)
    check_tensors(delta, like)
    return dict(delta)


def test_no_compression_copies_nothing():
    delta = random_delta(LENET)
    wire, residual = encode(delta, list(delta), Federation(), None)
    assert wire is delta
    assert residual is None
    assert decode(wire, delta, list(delta), Federation()) is wire


@given(SEEDS, SHAPES, st.sampled_from([0.0, 1e-30, 1.0, 1e37]))
def test_int8_is_within_half_a_step(seed, shapes, scale):
    delta = random_delta(shapes, seed, scale)
    received = receive(encode(delta, list(delta), INT8, None)[0], delta, list(delta), INT8)
    assert (flat(received) - flat(delta)).abs().max() <= flat(delta).abs().max() / 253.9


@given(SEEDS, SHAPES, st.sampled_from([0.001, 0.03, 0.999]))
def test_topk_keeps_the_largest_entries(seed, shapes, fraction):
    delta, federation = random_delta(shapes, seed), Federation(compression="topk", topk_fraction=fraction)
    received = flat(receive(encode(delta, list(delta), federation, None)[0], delta, list(delta)[::-1], federation))
    sent, kept = flat(delta), received != 0
    assert 0 <= kept.sum().item() - fraction * len(sent) < 1
    assert torch.equal(received[kept], sent[kept].bfloat16().float())
    assert (sent[~kept].abs() <= sent[kept].abs().min()).all()


@each_codec
@given(SEEDS, SHAPES)
def test_error_feedback_loses_nothing_over_rounds(federation, seed, shapes):
    residual, owed = None, 0
    for round_number in range(3):
        delta = random_delta(shapes, seed + round_number)
        wire, residual = encode(delta, list(delta), federation, residual)
        residual = load(save(residual))
        owed = owed + flat(delta) - flat(receive(wire, delta, list(delta), federation))
        assert torch.allclose(flat(residual), owed, atol=1e-5, rtol=0)


@each_codec
def test_buffers_travel_exactly(federation):
    parameters = random_delta(LENET)
    buffers = {"bn.running_var": torch.tensor([1e-9, 0.123456789]), "bn.count": torch.tensor(2**40 + 1)}
    wire, residual = encode(parameters | buffers, list(parameters), federation, None)
    received = receive(wire, parameters | buffers, list(parameters), federation)
    assert all(torch.equal(received[key], buffers[key]) for key in buffers)
    assert residual.keys() == parameters.keys()


@pytest.mark.parametrize(("federation", "ratio"), [(INT8, 3.5), (TOPK, 25)], ids=["int8", "topk"])
def test_lenet_shrinks_enough_with_the_framing_counted(federation, ratio):
    delta = random_delta(LENET)
    wire, _ = encode(delta, list(delta), federation, None)
    assert (1500 + sum(200 + tensor.numpy().nbytes for tensor in wire.values())) * ratio <= 62_006 * 4


@each_codec
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_update_is_refused_and_spares_the_residual(federation, poison):
    delta = random_delta(LENET)
    _, residual = encode(delta, list(delta), federation, None)
    delta["p4"][60, 7] = poison
    wire, after = encode(delta, list(delta), federation, residual)
    with pytest.raises(BadUpdate, match="p4 holds"):
        receive(wire, delta, list(delta), federation)
    assert torch.equal(flat(after), flat(residual))


@each_codec
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda wire, key: wire.pop(key), "missing"),
        (lambda wire, key: wire.update(p0=wire[key]), "extra"),
        (lambda wire, key: wire.update({key: wire[key][1:]}), "wrong shape"),
        (lambda wire, key: wire.update({key: wire[key].double()}), "wrong type"),
    ],
)
def test_malformed_arrays_are_refused(federation, spoil, cause):
    delta = random_delta(LENET)
    good, _ = encode(delta, list(delta), federation, None)
    for key in good:
        wire = dict(good)
        spoil(wire, key)
        with pytest.raises(BadUpdate, match=cause):
            decode(wire, delta, list(delta), federation)


@pytest.mark.parametrize(
    ("key", "where", "value", "cause"),
    [
        (".counts", 0, 2**31 - 1, "counts"),
        (".counts", slice(None), torch.tensor([-1, 1862]), "counts"),
        (".offsets", 0, -1, "positions"),
        (".offsets", slice(0, 2), 0, "positions"),
        (".offsets", -1, 62_006 - 2**15, "positions"),
    ],
)
def test_topk_positions_outside_the_model_are_refused(key, where, value, cause):
    delta = random_delta(LENET)
    wire, _ = encode(delta, list(delta), TOPK, None)
    wire[key][where] = value
    with pytest.raises(BadUpdate, match=cause):
        decode(wire, delta, list(delta), TOPK)
