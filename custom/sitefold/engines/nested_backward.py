"""Finds the autograd functions that start a backward pass inside the backward pass, as reentrant checkpointing does.

Their parameters are not in the loss's graph and may get a gradient several times. DDP and ZeRO expect neither.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sitefold.errors import InputError


class NestedBackward:
    """Only a function written in Python can nest. Each kind is a suspect until one pass has shown that it does not."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._cleared: set[type] = set()

    def suspects(self, loss: Tensor) -> list[Any]:
        """Asked at every step, since a model may checkpoint only some. It takes about a microsecond a node."""
        nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
        seen = {None, *nodes}
        for node in nodes:
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    nodes.append(earlier)
        return [node for node in nodes if isinstance(node, BackwardCFunction) and type(node) not in self._cleared]

    @contextmanager
    def watching(self, suspects: Sequence[Any]) -> Iterator[None]:
        """Around a backward pass. It clears each kind of function during which no parameter got a gradient."""
        kinds = {type(node) for node in suspects}
        nesting = {kind for kind in kinds if "Checkpoint" in kind.__name__}  # even around a block with no parameter
        running: list[type] = []

        def begin(kind: type, _: Any) -> None:
            running.append(kind)

        with ExitStack() as hooks:
            if kinds != nesting:
                for node in suspects:
                    hooks.enter_context(node.register_prehook(partial(begin, type(node))))
                    hooks.enter_context(node.register_hook(lambda *_: running.clear()))
                for parameter in self._parameters.values():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(lambda _: nesting.update(running)))
            yield
        self._cleared |= kinds - nesting

    @contextmanager
    def one_gradient_each(self, loss: Tensor) -> Iterator[None]:
        """Around a backward pass in which ZeRO sends each gradient as it comes, and cannot take a second."""
        done: set[str] = set()

        def count(key: str, _: Tensor) -> None:
            if key in done:
                raise InputError(
                    f"The model uses {key} under reentrant gradient checkpointing and once more, so it gets two "
                    "gradients, which ZeRO stages 2 and 3 and overlap_comm cannot take. Call checkpoint with "
                    "use_reentrant=False, or set deepspeed.zero_stage = 1 without overlap_comm."
                )
            done.add(key)

        with ExitStack() as hooks:
            if suspects := self.suspects(loss):
                hooks.enter_context(self.watching(suspects))
                for key, parameter in self._parameters.items():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(partial(count, key)))
            yield
