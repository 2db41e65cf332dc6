"""Checks, made as a model runs, for what DDP or ZeRO would train wrongly without a word."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks

# What a stand-in answers as the parameter would.
_HARMLESS = {
    *("device", "dtype", "layout", "is_floating_point", "element_size", "itemsize", "get_device"),
    *("is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_nested", "is_quantized", "is_complex"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn", "register_hook", "__hash__"),
    *("new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}
_TAKE_ONLY_THE_TYPE = {"to", "type_as"}  # of their second argument
_ALIASES = {"data", "detach"}  # harmless too, but they give another stand-in
EDITED_WHILE_EMPTY = (
    "while ZeRO stage 3 leaves it empty, which changes nothing. Edit it inside "
    "deepspeed.zero.GatheredParameters(parameter, modifier_rank=0), or use stage 2."
)


@contextmanager
def same_layers_on_all_ranks(model: nn.Module, ranks: Ranks, at_each_layer: bool) -> Iterator[None]:
    """Around a forward pass. ZeRO 2 and 3 pair up the ranks' tensors by their order of use, or silently mix them up.

    The layers are compared at the end. Stage 3 may hang before that, but not `at_each_layer`, which is slow.
    """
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


class NestedBackward:
    """Finds autograd functions that start a backward pass inside the backward pass, as reentrant checkpointing does.

    Their parameters are not in the loss's graph and may get a gradient several times. DDP and ZeRO expect neither.
    Only a function written in Python can nest. Each kind is a suspect until one pass has shown that it does not.
    """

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


class RefuseStandIns(TorchFunctionMode):
    """Refuses the use of a parameter while ZeRO-3 has left a stand-in, empty or rounded, in its place.

    Given `edit_error`, which says why an edit is lost and what to do, it refuses only edits.
    """

    def __init__(self, model: nn.Module, is_stand_in: Callable[[Any], bool], edit_error: str | None = None) -> None:
        super().__init__()
        self._is_stand_in, self._only_edits = is_stand_in, edit_error is not None
        self._edit_error = edit_error or EDITED_WHILE_EMPTY
        self._keys = {id(parameter): key for key, parameter in model.named_parameters()}
        self._aliases: dict[int, Tensor] = {}  # kept alive, so that their ids stay theirs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", name)
        key = self._stand_in_among(args[:1] if self._only_edits or name in _TAKE_ONLY_THE_TYPE else (args, kwargs))
        if key is None or name in _HARMLESS or _called_by_deepspeed():
            return function(*args, **kwargs)
        if name in _ALIASES and (alias := function(*args, **kwargs)) is not None:
            self._keys[id(alias)], self._aliases[id(alias)] = key, alias
            return alias
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise InputError(f"{key} is edited (by `{name}`) {self._edit_error}")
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
        return key if key and (id(value) in self._aliases or self._is_stand_in(value)) else None


def _called_by_deepspeed() -> bool:
    """For a `__torch_function__`. Stage 3's hooks handle stand-ins in the midst of a pass, and only the stack tells."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            return package == "deepspeed"
    return False
