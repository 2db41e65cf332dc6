"""What lets a restarted script go on as an unbroken one: the state that it keeps, and each round's seeds."""

import json
import random
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sitefold.data.loading import globals_restored
from sitefold.engines.optimizers import ScriptOptimizers
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks, packed, unpacked
from sitefold.tensors import Weights

_TREE = "tree"
_WORDS = 624  # of a Mersenne Twister's state
_FIRST_WORD = 3  # in the state of torch's, as 64-bit numbers: the seed, two counts in one, and a position come before
ALIKE = (0, 0, 0, 0)


class KeptState:
    """The script's `state=`, with its optimizers' learning rates or all their state. Nothing is pickled."""

    def __init__(
        self, objects: Mapping[str, Any], optimizers: ScriptOptimizers, whole: bool, device: torch.device
    ) -> None:
        if not isinstance(objects, Mapping):
            raise InputError('state= takes names, as in state={"scheduler": scheduler}.')
        for name, one in objects.items():
            has_methods = hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
            if not has_methods and not isinstance(one, torch.Generator):
                raise InputError(f"state[{name!r}] is a {type(one).__name__}. It needs state_dict and load_state_dict.")
        if whole and not optimizers.inner:
            raise InputError("train.keep_optimizer needs the script's optimizers. Give them to the Session.")
        self._objects, self._optimizers, self._whole, self._device = dict(objects), optimizers, whole, device
        self.first = self.take(first=True)

    def take(self, first: bool = False) -> Weights:
        tensors: Weights = {}
        own = {
            str(name): _packed(one.get_state() if isinstance(one, torch.Generator) else one.state_dict(), tensors, name)
            for name, one in self._objects.items()
        }
        optimizers = _packed(self._optimizers.state(self._whole and not first), tensors, "the optimizers")
        tree = json.dumps({"objects": own, "optimizers": optimizers}).encode()
        return tensors | {_TREE: torch.frombuffer(bytearray(tree), dtype=torch.uint8)}

    def restore(self, tensors: Weights) -> None:
        tree = json.loads(tensors[_TREE].numpy().tobytes()) if _TREE in tensors else {"objects": None}
        if tree["objects"] is None or tree["objects"].keys() != set(map(str, self._objects)):
            raise InputError("The script's state= had other names when this run began. Restore them, or start anew.")
        for name, one in self._objects.items():
            state = unpacked(tree["objects"][str(name)], tensors, self._device)
            one.set_state(state) if isinstance(one, torch.Generator) else one.load_state_dict(state)
        self._optimizers.load_state(unpacked(tree["optimizers"], tensors, self._device))


def _packed(value: Any, tensors: Weights, owner: str) -> Any:
    try:
        return packed(value, tensors)
    except TypeError as error:
        raise InputError(
            f"The state_dict() of {owner} holds {error}, and only tensors, arrays, numbers, text and "
            "containers of them are stored. Give state= a small object whose state_dict() leaves it out."
        ) from None


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    with globals_restored(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


def own_streams(ranks: Ranks) -> list[int]:
    """Collective. For torch, the device, `random` and NumPy: the first rank that now draws what this one does."""
    with generators_restored(ranks.device):
        drawn = [torch.rand(4).tolist(), torch.rand(4, device=ranks.device).tolist(), random.random(), np.random.rand()]
    return [everyone.index(own) for own, everyone in zip(drawn, zip(*ranks.gather(drawn), strict=True), strict=True)]


def seed_publicly(seed: int, streams: Sequence[int]) -> None:
    setters: list[Callable[..., object]] = [torch.manual_seed, torch.cuda.manual_seed_all, random.seed, np.random.seed]
    for set_seed, stream in zip(setters, streams, strict=True):
        set_seed((seed + stream) % 2**32)


def seed_secretly(ranks: Ranks, streams: Sequence[int] = ALIKE) -> None:
    """Collective. From a secret that the server cannot know. Left alone, the script's own seed would stand."""
    secret = ranks.broadcast(secrets.randbits(256))
    for_torch, for_device, for_random, for_numpy = (
        np.random.SeedSequence(secret, spawn_key=key).generate_state(_WORDS) for key in enumerate(streams)
    )
    random.seed(for_random.tobytes())
    np.random.seed(for_numpy)
    torch.manual_seed(int.from_bytes(for_device[:2].tobytes()))
    # The CPU's generator takes only 32 bits of a seed, few enough to search. Nothing public sets more.
    state = torch.get_rng_state()
    state.view(torch.int64)[_FIRST_WORD : _FIRST_WORD + _WORDS] = torch.from_numpy(for_torch.astype(np.int64))
    torch.set_rng_state(state)
