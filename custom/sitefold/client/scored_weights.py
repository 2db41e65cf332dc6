"""Tells whether a Client API script's metrics are of the weights that it received, or of those that it trained.

Both come in one `flare.send()`, and only what the script computes with can show which.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

# Operations that make outputs or figures of weights, unlike those that copy, save or subtract them.
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "embedding", "matmul", "mm", "mv", "addmm", "dot", "einsum")
_SCORING = {*_LAYERS, "mean", "sum", "item", "__float__"}
_MOST_OPERANDS = 10_000
_ROUNDING = 1e-6  # of a tensor's change, when it is sent as a difference


class WeightWatch(ExitStack):
    """Until it is closed, it notes the norm of each weight-sized operand since the last optimizer step.

    With `freeze`, optimizers and batch norm change nothing: a script then scores the same weights after training.
    """

    current: "WeightWatch | None" = None

    def __init__(self, received: Mapping[str, Tensor], freeze: bool) -> None:
        super().__init__()
        self.freeze = freeze
        self._received = {key: _norm(one) for key, one in received.items() if one.is_floating_point()}
        self._sizes = {received[key].numel() for key in self._received}
        self._norms: deque[Tensor] = deque(maxlen=_MOST_OPERANDS)
        self.enter_context(register_optimizer_step_post_hook(lambda *_: self._norms.clear()))
        if freeze:
            self.enter_context(register_optimizer_step_pre_hook(_drop_gradients))
        self.enter_context(_TorchOperations(self))
        WeightWatch.current = self
        self.callback(setattr, WeightWatch, "current", None)

    def note(self, operands: Iterable[Any]) -> None:
        for one in operands:
            if isinstance(one, np.ndarray) and one.dtype.kind == "f" and one.size in self._sizes:
                self._norms.append(_norm(torch.from_numpy(np.array(one, np.float64))))
            elif _is_plain_float(one) and one.numel() in self._sizes:
                self._norms.append(_norm(one))

    def saw(self, trained: Mapping[str, Tensor]) -> bool:
        """Whether the script computed with any of these tensors that is not as it was received."""
        seen = torch.tensor([float(norm) for norm in self._norms], dtype=torch.float64)
        for key in trained.keys() & self._received.keys():
            norm = _norm(trained[key].double())
            if ((seen - norm).abs() < _ROUNDING * (norm - self._received[key]).abs()).any():
                return True
        return False


def _is_plain_float(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter) or torch.func.debug_unwrap(value) is not value:
        return False
    return value.is_floating_point() and value.layout == torch.strided and not (value.is_nested or value.is_meta)


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor.detach(), dtype=torch.float64)


def _drop_gradients(optimizer: Optimizer, *_: object) -> None:
    optimizer.zero_grad(set_to_none=True)


class _TorchOperations(TorchFunctionMode):
    def __init__(self, watch: WeightWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._watch.freeze and func is torch.nn.functional.batch_norm:
            inputs, *statistics = args[:3]
            args = (inputs, *(one if one is None else one.clone() for one in statistics), *args[3:])
        if not torch.compiler.is_compiling() and getattr(func, "__name__", "") in _SCORING:
            self._watch.note(args)
        return func(*args, **(kwargs or {}))


class WatchedArray(np.ndarray):
    """An array that tells the current `WeightWatch` of its sums and products, as do the arrays made from it."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        if WeightWatch.current and (method == "reduce" or ufunc is np.matmul):
            WeightWatch.current.note(inputs)
        for name in named.keys() & {"out", "where"}:
            named[name] = _plain(named[name])
        result = getattr(ufunc, method)(*_plain(inputs), **named)
        return result.view(WatchedArray) if type(result) is np.ndarray else result

    def __array_function__(self, func: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        if WeightWatch.current and func.__name__ in _SCORING:
            WeightWatch.current.note(args)
        return super().__array_function__(func, types, args, kwargs)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)  # so that what a script saves opens without Sitefold


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return np.asarray(value) if isinstance(value, WatchedArray) else value
