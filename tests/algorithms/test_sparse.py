"""`compression = "sparse"`: its codec, its settings, and the part of the residual that a site trains from."""

import math
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sitefold.algorithms import low_rank, sparse_entries
from sitefold.algorithms.compression import Compression
from sitefold.algorithms.sparse_codec import Sparse, deflate
from sitefold.config.job import open_job
from sitefold.config.reading import as_table
from sitefold.config.schema import FederationSettings
from sitefold.errors import BadUpdate


def through(vector, fraction, parts=3):
    """The largest entries as they arrive, and their bytes."""
    most = max(256, math.ceil(len(vector) * fraction))
    sections = sparse_entries.to_sections(vector.tensor_split(parts), most)
    read = sparse_entries.from_sections(np.frombuffer(b"".join(sections), np.uint8), most, len(vector))
    return read(0, len(vector)), len(deflate(sections, zlib.Z_HUFFMAN_ONLY))


def sent(tensors, bits):
    """The tensors as they arrive through the whole codec, and their bytes."""
    named = {f"p{number}": tensor for number, tensor in enumerate(tensors)}
    step = Compression(FederationSettings(compression="sparse", sparse_bits=bits), list(named))
    wire, left = step.encode(named)
    found = step.decode(wire, named)
    assert all((tensor - found[key]).nan_to_num().equal(left[key].nan_to_num()) for key, tensor in named.items())
    return [found[key] for key in named], len(wire[".sparse"])


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(found, meant):
    """The part of the sum of squares that has not arrived."""
    missing = sum((one.double() - other).square().sum() for one, other in zip(found, meant, strict=True))
    return float(missing / sum(one.double().square().sum() for one in meant))


SHAPES = [(), (0,), (0, 9), (300,), (3, 500), (8, 8), (200, 40), (64, 160), (16, 6, 5, 5)]


@given(
    st.integers(0, 999),
    st.lists(st.sampled_from(SHAPES), max_size=4),
    st.sampled_from([0.01, 0.22, 1.0, 3.0]),
    st.sampled_from([1e-30, 1.0, 1e30]),
    st.integers(1, 3),
)
def test_any_tensors_keep_to_their_bits_and_come_closer(seed, shapes, bits, scale, power):
    tensors = [scale * noise(*shape, seed=seed + n) ** power for n, shape in enumerate([(90, 50), *shapes])]
    found, size = sent(tensors, bits)
    assert error(found, tensors) < 0.95
    assert size < 1.15 * max(2000, bits * sum(map(torch.numel, tensors))) / 8 + 150


@pytest.mark.parametrize("shape", [(256, 512), (512, 256), (128, 64, 4, 4), (64, 4500)])
def test_a_change_of_low_rank_arrives_nearly_whole_where_entries_alone_would_not(shape):
    change = (noise(shape[0], 4) @ noise(4, math.prod(shape[1:]), seed=1)).view(shape)
    assert error(sent([change], 0.22)[0], [change]) < 0.2
    assert error([through(change.flatten(), 0.03)[0]], [change.flatten()]) > 0.6


def test_scattered_entries_go_as_entries():
    change = noise(256, 512) * (noise(256, 512, seed=1) > 2.3)
    assert error(sent([change], 0.1)[0], [change]) < 0.1


def test_the_bits_go_to_the_tensor_that_changed_most():
    tensors = [scale * noise(200, 8, seed=seed) @ noise(8, 200, seed=9) for seed, scale in enumerate((1, 0.01))]
    found, _ = sent(tensors, 0.1)
    assert error(found[:1], tensors[:1]) < 0.3
    assert not found[1].any()


def test_the_product_of_the_factors_is_exact():
    change = noise(100, 300)
    factors = low_rank.Factors.of(change, low_rank.strongest_directions(change, 3.0)[0])
    whole = (factors.left.long() * factors.steps) @ factors.right.long()
    assert len(factors.steps) == 50
    assert torch.equal(factors.product(), (whole.double() * factors.unit).float())


def test_packing_neither_reads_nor_moves_the_global_generator():
    change, found = noise(100, 300), []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        found += sent([change], 0.22)[0]
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(*found)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_arrives_beside_a_matrix_that_takes_all_the_bits(bad):
    broken = noise(20, 20).index_fill(0, torch.tensor([3]), bad)
    assert not sent([1e6 * noise(200, 200), broken], 0.22)[0][1].isfinite().all()


def test_no_change_arrives_as_none():
    assert not sent([torch.zeros(64, 64)], 0.22)[0][0].any()


@given(
    st.integers(0, 999), st.sampled_from([300, 5000, 70_000]), st.sampled_from([1e-4, 0.025, 0.9]), st.integers(1, 3)
)
def test_it_keeps_the_largest_entries_each_within_an_octave(seed, size, fraction, power):
    vector = torch.randn(size, generator=torch.Generator().manual_seed(seed)) ** power
    found, _ = through(vector, fraction)
    kept = found != 0
    assert kept.sum() == max(256, math.ceil(size * fraction))
    assert (vector[~kept].abs() <= 1.01 * vector[kept].abs().min()).all()
    in_reach = kept & (vector.abs() > vector.abs().max() / 2**10)
    assert ((found / vector)[in_reach].log2().abs() < 1.02).all()
    assert (vector - found).norm() < vector.norm()


def test_pieces_and_ties_change_nothing(monkeypatch):
    vector = torch.randn(9000, generator=torch.Generator().manual_seed(0)).sign()
    whole, _ = through(vector, 0.1, parts=1)
    monkeypatch.setattr(sparse_entries, "_PIECE", 64)
    assert torch.equal(through(vector, 0.1, parts=7)[0], whole)
    assert torch.equal(whole, vector * (torch.arange(9000) < 900))


@pytest.mark.parametrize("places", [[], [0], [254], [255], [256], [0, 255, 511, 512, 99_999]])
def test_gaps_of_any_length_arrive(places):
    vector = torch.zeros(100_000).index_fill(0, torch.tensor(places, dtype=torch.long), -3.0)
    assert torch.equal(through(vector, 0.01)[0], vector)


@pytest.mark.parametrize("fraction", [0.005, 0.025, 0.05])
def test_an_entry_costs_the_entropy_of_its_position_and_about_two_bits(fraction):
    _, size = through(torch.randn(10**6, generator=torch.Generator().manual_seed(0)), fraction)
    entropy = -math.log2(fraction) - (1 / fraction - 1) * math.log2(1 - fraction)
    assert 8 * size / (fraction * 10**6) < entropy + 2.2


def payload(count, codes, gaps, rank=0):
    return zlib.compress(
        struct.pack("<H", rank) + struct.pack("<Q12f", count, *[1.0] * 12) + bytes(codes) + bytes(gaps)
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"not deflated", "damaged"),
        (payload(1, [0], [5])[:-1], "damaged"),
        (payload(1, [0], [5]) + b"more", "damaged"),
        (zlib.compress(bytes(20_000_000)), "larger model"),
        (zlib.compress(bytes(200_000)), "larger model"),
        (zlib.compress(bytes(5)), "no header"),
        (zlib.compress(b"."), "factors do not fit"),
        (payload(1, [0], [5], rank=2), "factors do not fit"),
        (payload(1, [0], [0] * 999, rank=11), "factors do not fit"),
        (payload(2**63, [], []), "the job allows"),
        (payload(2, [0, 0], [5]), "do not fit"),
        (payload(1, [0], [5, 5]), "do not fit"),
        (payload(1, [24], [5]), "do not fit"),
        (payload(1, [0], [255, 255, 255, 235]), "do not fit"),
    ],
    ids=range(14),
)
def test_a_payload_that_does_not_fit_is_refused_in_little_memory(data, cause):
    codec, wire = (
        Sparse([torch.Size([20, 50])], 0.01),
        {".sparse": torch.frombuffer(bytearray(data), dtype=torch.uint8)},
    )
    tracemalloc.start()
    try:
        with pytest.raises(BadUpdate, match=cause):
            codec.open(wire)
        assert tracemalloc.get_traced_memory()[1] < 150_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [3, 5])
def test_buffers_of_another_size_are_refused(length):
    step, delta = Compression(FederationSettings(compression="sparse"), ["p"]), {"p": torch.ones(9)}
    wire, _ = step.encode(delta | {"b": torch.ones(length)})
    with pytest.raises(BadUpdate, match="model"):
        step.decode(wire, delta | {"b": torch.ones(4)})


@pytest.mark.parametrize("lookahead", [0.0, 0.4, 1.0])
def test_a_site_trains_from_a_part_of_its_residual_and_loses_none_of_it(lookahead):
    step = Compression(FederationSettings(compression="sparse", sparse_lookahead=lookahead), ["p"])
    received, residual, learned = torch.randn(3, 2000, generator=torch.Generator().manual_seed(0))
    received *= 2
    start = step.resume({"p": residual.clone()}, {"p": received})["p"]
    torch.testing.assert_close(start, received + lookahead * residual)
    wire, left = step.encode({"p": start + learned - received})
    torch.testing.assert_close(step.decode(wire, left)["p"] + left["p"], residual + learned)


def test_sparse_goes_both_ways_unless_the_job_says_otherwise():
    settings = open_job("digits_ddp", {"federation.compression": "sparse"}).settings
    assert settings.federation.broadcast_compression == "sparse"
    assert "broadcast_compression" not in as_table(settings)["federation"]
    assert FederationSettings(compression="sparse", broadcast_compression="none").broadcast_compression == "none"
