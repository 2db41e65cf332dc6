"""NVFlare's own filters, as in a site's privacy.json, see whole NumPy arrays under the model's own names.

Slices, packing and prefixes are Sitefold's affair, and would let a tensor slip past a filter that goes by names. The
server's filters get the same, since the simulator gives a site's privacy.json to the server too.
"""

import numpy as np
from nvflare.apis.dxo import DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.utils.task_utils import get_filters, materialize_lazy_download_refs

from sitefold.flare.wire import SHAPES, from_slices, to_slices
from sitefold.protocol.messages import MOVED

_PLAIN = "sitefold_plain_result"


def has_filters(fl_ctx: FLContext, task: str, outgoing: bool, at_server: bool = False) -> bool:
    """Whether the party or the job has filters for this task. Only NVFlare's runner knows the job's."""
    name = "task_data_filters" if outgoing == at_server else "task_result_filters"
    runner = fl_ctx.get_prop(FLContextKey.RUNNER)
    of_the_job = getattr(getattr(runner, "config", None) if at_server else runner, name, None) or {}
    return bool(get_filters(name, fl_ctx, of_the_job, task, FilterKey.OUT if outgoing else FilterKey.IN))


def make_task_plain(task: Shareable, fl_ctx: FLContext) -> None:
    if (dxo := from_shareable(task)).meta.get(SHAPES):
        slices = materialize_lazy_download_refs(dxo.data, fl_ctx.get_engine().get_cell(), fl_ctx.get_run_abort_signal())
        dxo.data, dxo.meta[SHAPES] = from_slices(dict(slices), dxo.meta[SHAPES]), {}
        dxo.update_shareable(task)


def around_the_servers_filters(event: str, fl_ctx: FLContext) -> None:
    """Make a reply plain before the server's filters, and restore it after. Each reply has a context of its own."""
    if event not in (EventType.BEFORE_TASK_RESULT_FILTER, EventType.AFTER_TASK_RESULT_FILTER):
        return
    if (result := fl_ctx.get_prop(FLContextKey.TASK_RESULT)).get_return_code() != ReturnCode.OK:
        return
    if event == EventType.AFTER_TASK_RESULT_FILTER:
        if plain := fl_ctx.get_prop(_PLAIN):
            plain.restore(result)
    elif has_filters(fl_ctx, fl_ctx.get_prop(FLContextKey.TASK_NAME), outgoing=False, at_server=True):
        fl_ctx.set_prop(_PLAIN, PlainResult(result), private=True, sticky=False)


class PlainResult:
    """A reply while the filters have it."""

    def __init__(self, result: Shareable) -> None:
        dxo = from_shareable(result)
        self._is_change = dxo.data_kind == DataKind.WEIGHT_DIFF
        self._as_torch = any(not isinstance(piece, np.ndarray) for piece in dxo.data.values())
        pieces = {name: one.materialize() if hasattr(one, "materialize") else one for name, one in dxo.data.items()}
        arrays = from_slices({name: np.asarray(one) for name, one in pieces.items()}, dxo.meta.get(SHAPES, {}))
        self._forms = {key: (array.shape, array.dtype) for key, array in arrays.items()}
        dxo.data, dxo.meta[SHAPES] = {key.removeprefix(MOVED): array for key, array in arrays.items()}, {}
        dxo.update_shareable(result)

    def restore(self, result: Shareable) -> None:
        """In the types and slices that the server takes. A change that a filter took out is sent as none."""
        dxo, arrays = from_shareable(result), {}
        for key, (shape, dtype) in self._forms.items():
            if (array := dxo.data.pop(key.removeprefix(MOVED), None)) is not None:
                arrays[key] = np.asarray(array if dtype.kind == "f" else np.rint(array), dtype)
            elif self._is_change:
                arrays[key] = np.zeros(shape, dtype)
        dxo.data, dxo.meta[SHAPES] = to_slices(arrays, self._as_torch)
        dxo.update_shareable(result)
