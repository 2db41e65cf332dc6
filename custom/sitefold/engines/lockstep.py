"""Catches a model that takes different paths on different ranks.

ZeRO stages 2 and 3 pair up the ranks' tensors by the order of their use. With such a model they hang, or add one
layer's gradients to another's without a word.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from sitefold.errors import InputError
from sitefold.ranks import Ranks


@contextmanager
def same_layers_on_all_ranks(model: nn.Module, ranks: Ranks, at_each_layer: bool) -> Iterator[None]:
    """Compared at the end of the forward pass. Stage 3 may hang before that, but not `at_each_layer`, which is slow."""
    ran: list[str] = []

    def compare() -> None:
        for step in zip(*ranks.gather(ran), strict=False):
            if len(names := sorted(set(step))) > 1:
                raise InputError(
                    f"The model runs different layers on different ranks ({' against '.join(names)}), which ZeRO "
                    'stages 2 and 3 cannot train. Set deepspeed.zero_stage = 1, or train.engine = "ddp".'
                )
        ran.clear()

    def note(name: str, *_: Any) -> None:
        ran.append(name)
        if at_each_layer:
            compare()

    with ExitStack() as hooks:
        for name, module in model.named_modules(prefix="model"):
            if list(module.parameters(recurse=False)):  # prepended, to come before stage 3 fetches the parameters
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name), prepend=True))
        yield
    ran.append("the end of the forward pass")
    compare()
