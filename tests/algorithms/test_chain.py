"""A new update step is one class and one line in a table."""

import pytest

from commands import assert_same_bits, weights
from in_memory import federate
from sitefold.algorithms.update_steps import DOWN, UP
from sitefold.algorithms.updates import UpdateStep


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
