"""Catches a model or loss that computes with a parameter while ZeRO-3 has left an empty tensor in its place."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sitefold.engines import deepspeed_internals as internals
from sitefold.engines.base import Forward
from sitefold.errors import InputError

# What a stand-in answers as the parameter would.
_HARMLESS = {
    *("device", "dtype", "layout", "is_floating_point", "element_size", "itemsize", "get_device"),
    *("is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_nested", "is_quantized", "is_complex"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn", "register_hook", "__hash__"),
    *("new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}
_TAKE_ONLY_THE_TYPE = {"to", "type_as"}  # of their second argument
_ALIASES = {"data", "detach"}  # harmless too, but they give another stand-in


class StandInWatch:
    """Watching slows every operation. So it watches passes 1, 2, 4, 8 and so on, which also finds a later use."""

    def __init__(self, model: nn.Module, engine: Any) -> None:
        self._model, self._engine = model, engine
        self._steps = self._evaluations = 0

    def step(self) -> AbstractContextManager[Any]:
        self._steps += 1
        if self._steps == 1:  # what an evaluation left gathered would hide a use that fails after the next `load`
            internals.forget_gathered_parameters(self._engine)
        return RefuseStandIns(self._model) if self._steps.bit_count() == 1 else nullcontext()

    @contextmanager
    def evaluation(self, forward: Forward) -> Iterator[Forward]:
        """From the first call of `forward` to the second: the loss comes between, and a loader's workers before."""
        self._evaluations += 1
        due = self._evaluations.bit_count() == 1
        with ExitStack() as watch:

            def watched(*inputs: Any, **named: Any) -> Any:
                nonlocal due
                watch.close()
                if due:
                    watch.enter_context(RefuseStandIns(self._model))
                due = False
                return forward(*inputs, **named)

            yield watched


class RefuseStandIns(TorchFunctionMode):
    def __init__(self, model: nn.Module, only_edits: bool = False) -> None:
        super().__init__()
        self._only_edits = only_edits
        self._keys = {id(parameter): key for key, parameter in model.named_parameters()}
        self._aliases: dict[int, Tensor] = {}  # kept alive, so that their ids stay theirs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", name)
        key = self._stand_in_among(args[:1] if self._only_edits or name in _TAKE_ONLY_THE_TYPE else (args, kwargs))
        if key is None or name in _HARMLESS or internals.called_by_deepspeed():
            return function(*args, **kwargs)
        if name in _ALIASES and (alias := function(*args, **kwargs)) is not None:
            self._keys[id(alias)], self._aliases[id(alias)] = key, alias
            return alias
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise InputError(
                f"{key} is edited (by `{name}`) while ZeRO stage 3 leaves it empty, which changes nothing. Edit it "
                "inside deepspeed.zero.GatheredParameters(parameter, modifier_rank=0), or use stage 2."
            )
        if self._only_edits:
            return function(*args, **kwargs)
        raise InputError(
            f"The model or its loss uses {key} (in `{name}`) outside the forward of the layer that owns it, where "
            "ZeRO stage 3 leaves it empty. Set deepspeed.zero_stage = 2. Or, in the model's forward, reach it as an "
            "attribute (`self.layer.weight`) and not through parameters() or a list; for an L2 penalty, use "
            "train.weight_decay."
        )

    def _stand_in_among(self, value: Any) -> str | None:
        if isinstance(value, tuple | list | dict):
            items = value.values() if isinstance(value, dict) else value
            return next(filter(None, map(self._stand_in_among, items)), None)
        key = self._keys.get(id(value))
        return key if key and (id(value) in self._aliases or internals.is_stand_in(value)) else None
