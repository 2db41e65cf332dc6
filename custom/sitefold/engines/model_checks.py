"""Checks that refuse a model which an engine would silently train wrongly."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks

# What a placeholder answers as the parameter would.
_HARMLESS = {
    *("device", "dtype", "layout", "is_floating_point", "element_size", "itemsize", "get_device"),
    *("is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_nested", "is_quantized", "is_complex"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn", "register_hook", "__hash__"),
    *("new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}
_TAKE_ONLY_THE_TYPE = {"to", "type_as"}  # of their second argument
_ALIASES = {"data", "detach"}  # harmless too, but they give another placeholder
EDITED_WHILE_EMPTY = (
    "while ZeRO stage 3 leaves it empty, which changes nothing. Edit it inside "
    "deepspeed.zero.GatheredParameters(parameter, modifier_rank=0), or use stage 2."
)
_USED_WHILE_EMPTY = (
    "outside its layer's forward, where ZeRO stage 3 leaves it empty. Set deepspeed.zero_stage = 2, or reach it in the "
    "model's forward as `self.layer.weight`."
)


def check_trainable(model: nn.Module) -> None:
    """Refuse a model with nothing to train, or with sparse gradients."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter to train. Take a pattern out of model.freeze.")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise InputError(f"The model's {name} has sparse gradients, which no engine takes. Drop sparse=True.")


def refuse_max_norm(model: nn.Module) -> None:
    """Refuse an embedding with `max_norm`, which only a whole model on one rank trains rightly."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"The model's {name} sets max_norm, whose edits to the weights would differ between ranks. Scale the "
                'looked-up rows instead (`rows.renorm(2, 0, max_norm)`), or use train.engine = "ddp" on one rank.'
            )


@contextmanager
def same_layers_on_all_ranks(layers: Mapping[str, nn.Module], ranks: Ranks, at_each_layer: bool) -> Iterator[None]:
    """Refuse a forward pass that runs other layers on another rank: ZeRO 2, 3 and FSDP2 would mix up their tensors.

    The layers are compared at the end. Gathering them may hang before that, but not `at_each_layer`, which is slow.
    """
    ran: list[str] = []

    def compare() -> None:
        for step in zip(*ranks.gather(ran), strict=False):
            if len(names := sorted(set(step))) > 1:
                raise InputError(
                    f"The model runs different layers on different ranks ({' against '.join(names)}), which FSDP2 "
                    'and ZeRO stages 2 and 3 cannot train. Set train.engine = "ddp", or "deepspeed" with '
                    "deepspeed.zero_stage = 1."
                )
        ran.clear()

    def note(name: str, *_: Any) -> None:
        ran.append(name)
        if at_each_layer:
            compare()

    with ExitStack() as hooks:
        for name, module in layers.items():  # prepended, to come before the parameters are gathered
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
        """The autograd nodes that may start a nested backward pass. A model may have them only in some steps."""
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
        """Watch a backward pass, and clear each kind of function during which no parameter got a gradient."""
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
                self._on_each_gradient(hooks, lambda *_: nesting.update(running))
            yield
        self._cleared |= kinds - nesting

    @contextmanager
    def one_gradient_each(self, loss: Tensor) -> Iterator[None]:
        """Refuse a parameter's second gradient in a backward pass, where ZeRO has already sent the first."""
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
                self._on_each_gradient(hooks, count)
            yield

    def _on_each_gradient(self, hooks: ExitStack, hook: Callable[[str, Tensor], None]) -> None:
        for key, parameter in self._parameters.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(partial(hook, key)))


class RefusePlaceholders(TorchFunctionMode):
    """Refuses the use of a parameter while ZeRO-3 or FSDP2 has left a placeholder or a shard in its place.

    Given `edit_error`, which says why an edit is lost and what to do, it refuses only edits.
    """

    def __init__(
        self,
        parameters: Iterable[tuple[str, Tensor]],
        is_placeholder: Callable[[Any], bool],
        edit_error: str = "",
        use_error: str = "",
    ) -> None:
        super().__init__()
        self._is_placeholder, self._only_edits = is_placeholder, bool(edit_error)
        self._edit_error = edit_error or use_error or EDITED_WHILE_EMPTY
        self._use_error = use_error or _USED_WHILE_EMPTY
        self._keys = {id(parameter): key for key, parameter in parameters}
        self._aliases: dict[int, Tensor] = {}  # kept alive, so that their ids stay theirs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", name)
        key = self._placeholder_among(args[:1] if self._only_edits or name in _TAKE_ONLY_THE_TYPE else (args, kwargs))
        if key is None or name in _HARMLESS or _called_by_the_library():
            return function(*args, **kwargs)
        if name in _ALIASES and (alias := function(*args, **kwargs)) is not None:
            self._keys[id(alias)], self._aliases[id(alias)] = key, alias
            return alias
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise InputError(f"{key} is edited (by `{name}`) {self._edit_error}")
        if self._only_edits:
            return function(*args, **kwargs)
        raise InputError(f"The model or its loss uses {key} (in `{name}`) {self._use_error}")

    def _placeholder_among(self, value: Any) -> str | None:
        if isinstance(value, tuple | list | dict):
            items = value.values() if isinstance(value, dict) else value
            return next(filter(None, map(self._placeholder_among, items)), None)
        key = self._keys.get(id(value))
        return key if key and (id(value) in self._aliases or self._is_placeholder(value)) else None


def _called_by_the_library() -> bool:
    """The library's hooks handle placeholders in the midst of a pass, and only the stack tells them from the model."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed.fsdp"):
            return True
        package = module.partition(".")[0]
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            return package == "deepspeed"
    return False
