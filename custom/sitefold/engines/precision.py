"""Mixed precision: which one a device can run, and how a model is called in it."""

from collections.abc import Callable
from contextlib import ContextDecorator, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sitefold.config.schema import Precision

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def runnable_precision(wanted: Precision, device: torch.device) -> Precision:
    """The precision that really runs: tf32 needs Ampere, and fp16 on a CPU becomes bf16 or fp32."""
    if wanted == "tf32":
        return "tf32" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    if wanted != "fp16" or device.type != "cpu":
        return wanted
    return "bf16" if cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    """Whether this CPU has bf16 instructions."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.9 lacks it
    return any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def autocasting(model: Callable[..., Any], precision: Precision, device: torch.device) -> Callable[..., Any]:
    """Wrap `model` in autocast, with fp32 outputs. On a GPU, fp32 and tf32 set switches for the whole process."""
    if DTYPES[precision] == torch.float32:
        if device.type == "cuda":
            # Not the newer `fp32_precision`: once that is set, reading these raises, and torch.compile reads them.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
        return model

    emulated = precision == "bf16" and device.type == "cpu" and not cpu_has_bf16()

    def forward(*inputs: Any, **named: Any) -> Any:
        with torch.autocast(device.type, DTYPES[precision]), _Bf16OnFp32Kernels() if emulated else nullcontext():
            return cast_floats(model(*inputs, **named), torch.float32)

    return forward


def with_16_bit_weights(model: nn.Module, precision: Precision, device: torch.device) -> Callable[..., Any]:
    """As `autocasting`, for a model whose parameters will be rounded to `precision` while its buffers stay fp32."""
    forward = autocasting(model, precision, device)
    if DTYPES[precision] == torch.float32:
        return forward
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.forward = _Fp32Norm()(module.forward)
    dtype = DTYPES[precision]
    return lambda *inputs, **named: forward(*cast_floats(inputs, dtype), **cast_floats(named, dtype))


class _Bf16OnFp32Kernels(TorchFunctionMode):
    """Emulates bf16 convolutions (bf16 in and out, fp32 sums), since torch's fallback kernels are very slow."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.conv1d, torch.conv2d, torch.conv3d) and _may_swap_kernels():
            rounded, named = cast_floats(cast_floats((args, kwargs or {}), torch.bfloat16), torch.float32)
            with torch.autocast("cpu", enabled=False):
                return function(*rounded, **named).bfloat16()
        return function(*args, **(kwargs or {}))


def _may_swap_kernels() -> bool:
    """Not in a checkpointed block: the backward pass runs it again without us, and must save the same tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):  # raises if checkpointing has set some
            return torch.is_autocast_enabled("cpu")
    except RuntimeError:
        return False


class _Fp32Norm(TorchFunctionMode, ContextDecorator):
    """Norm kernels take 16-bit inputs with fp32 running statistics only if the scale and shift are fp32 too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.functional.batch_norm, nn.functional.instance_norm):
            return function(args[0], *cast_floats(args[1:], torch.float32), **cast_floats(kwargs or {}, torch.float32))
        return function(*args, **(kwargs or {}))


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in a value, also inside plain tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if type(value) in (tuple, list):
        return type(value)(cast_floats(item, dtype) for item in value)
    if type(value) is dict:
        return {key: cast_floats(item, dtype) for key, item in value.items()}
    return value
