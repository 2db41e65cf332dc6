"""Carries one exchange over NVFlare's tasks, and decides when to stop waiting for a site."""

import threading
import time
from functools import partial
from typing import Any

from nvflare.apis.controller_spec import ClientTask
from nvflare.apis.controller_spec import Task as FlareTask
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.fuel.utils.memory_utils import cleanup_memory

from sitefold.errors import BadUpdate
from sitefold.flare.wire import FIELDS, LARGE, LARGE_BYTES, SHAPES, received_tensors, serialised_size, to_slices
from sitefold.messages import ERROR_TEXT
from sitefold.server.exchange import Exchange
from sitefold.settings.schema import FederationSettings
from sitefold.strategies.lazy import LazyTensors

_LOOK_EVERY = 0.25
_HOLD_SECONDS = 2.0
_TASK_NAMES = {"train": "train", "evaluate": "validate", "hello": "hello", "weights": "submit_model"}


class Transport:
    def __init__(
        self, controller: Controller, limits: FederationSettings, simulated: bool, extra_meta: dict[str, Any]
    ) -> None:
        self._controller, self._limits, self._simulated = controller, limits, simulated
        self._extra_meta = extra_meta
        self._changed = threading.Condition()
        self._exchange: Exchange | None = None
        self._fetched: set[str] = set()
        self._heard: dict[str, float] = {}
        self._lost: set[str] = set()
        self._overdue: dict[str, float] = {}  # since when, for the sites that have fetched no task after a deadline
        self._began = self._last_answer = time.monotonic()
        self._quorate_since: float | None = None
        self._over = False

    def carry(self, exchange: Exchange, fl_ctx: FLContext, abort: Signal) -> None:
        """Return when every site has answered or is given up, or too few are left. Raises if the job is aborted."""
        tasks = [self._flare_task(exchange, site) for site in exchange.tasks]
        large = max(exchange.downloads.values()) > LARGE_BYTES
        if large:
            cleanup_memory()  # the last round's weights, which malloc would keep
        try:
            for site, task in zip(exchange.tasks, tasks, strict=True):
                # A task for each site: NVFlare deep-copies the weights of a broadcast.
                self._controller.send(task, fl_ctx, targets=[site])
            with self._changed:
                self._exchange, self._quorate_since = exchange, None
                self._changed.notify_all()
                while exchange.pending and exchange.spare >= 0:
                    if abort.triggered:
                        raise KeyboardInterrupt("NVFlare stopped the job.")
                    self._changed.wait(_LOOK_EVERY)
                    self._give_up_on_late_sites(exchange)
        finally:
            with self._changed:
                self._exchange = None
                self._fetched.clear()
            for task in tasks:
                self._controller.cancel_task(task)
            if large:
                cleanup_memory()  # the transfers' buffers, before the next weights are made

    def _give_up_on_late_sites(self, exchange: Exchange) -> None:
        now, patience = time.monotonic(), self._limits.site_timeout
        for site in exchange.pending:
            if self._remaining(exchange, site) == 0:
                late = "it was not ready in time" if exchange.tasks[site].kind == "hello" else ERROR_TEXT["timeout"]
                exchange.miss(site, late if site in self._fetched else "it did not come in time")
                self._overdue.setdefault(site, now)
            elif now - self._last_sign(exchange, site) > patience:
                self._lost.add(site)
                if site in self._heard:  # its signs of life may come back long before it can take a task
                    self._overdue.setdefault(site, now - patience)
                silent = f"nothing was heard from it for {patience:g} s (federation.site_timeout)"
                exchange.miss(site, silent if site in self._heard else "it never started")
            elif now - self._overdue.get(site, now) > patience and exchange.quorate and not self._simulated:
                exchange.miss(site, "it is still busy with an earlier task")

    def _remaining(self, exchange: Exchange, site: str) -> float | None:
        """Start-up has a deadline of its own. That of a round runs in it only once enough sites are ready."""
        task, now = exchange.tasks[site], time.monotonic()
        if task.kind != "hello":
            return None if task.timeout is None else max(0.0, exchange.started + task.timeout - now)
        deadline = exchange.started + self._limits.start_timeout
        if task.timeout is not None and exchange.quorate:
            self._quorate_since = self._quorate_since or now
            deadline = min(deadline, self._quorate_since + task.timeout)
        return max(0.0, deadline - now)

    def _last_sign(self, exchange: Exchange, site: str) -> float:
        heard = self._heard.get(site, self._began)
        if site in self._lost:  # it is waited for again only if the round cannot do without it
            return exchange.started if exchange.spare == 0 and site in exchange.voters else heard
        if self._simulated and site not in self._fetched:  # with fewer threads than sites, it may be waiting its turn
            working = (self._heard[other] for other in exchange.pending if other in self._fetched)
            return max(heard, exchange.started, self._last_answer, *working)
        return heard

    def hear(self, site: str, waiting: bool) -> bool:
        """Note a sign of life. A `waiting` site is held until there is a task; True asks it to wait some more."""
        with self._changed:
            self._heard[site] = time.monotonic()
            self._lost.discard(site)
            return waiting and not self._changed.wait_for(lambda: self._should_ask(site), _HOLD_SECONDS)

    def _should_ask(self, site: str) -> bool:
        exchange = self._exchange
        if self._over or (exchange and site in exchange.pending):
            return True
        # In the simulator, this site may be holding the thread that another needs.
        return bool(self._simulated and exchange and set(exchange.pending) - self._fetched - self._lost)

    def close(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()

    def _flare_task(self, exchange: Exchange, site: str) -> FlareTask:
        task = exchange.tasks[site]
        params, shapes = to_slices({key: tensor.detach().numpy() for key, tensor in exchange.tensors[site].items()})
        large = sum(piece.nbytes for piece in params.values()) > LARGE_BYTES
        meta = {FIELDS: task.model_dump(), SHAPES: shapes, LARGE: large, **self._extra_meta}
        exchange.downloads[site] = serialised_size(params, meta)
        model = FLModel(params_type=ParamsType.FULL, params=params, current_round=task.round, meta=meta)
        return FlareTask(
            name=_TASK_NAMES[task.kind],
            data=FLModelUtils.to_shareable(model),
            before_task_sent_cb=partial(self._sending, exchange, meta[FIELDS]),
            result_received_cb=partial(self._received, exchange),
        )

    def _sending(self, exchange: Exchange, fields: dict[str, Any], client_task: ClientTask, fl_ctx: FLContext) -> None:
        site = client_task.client.name
        with self._changed:
            self._fetched.add(site)
            self._overdue.pop(site, None)
            self._heard[site] = time.monotonic()
            # The site ends its ranks at the same deadline; a server deadline alone would leave them hung.
            fields["timeout"] = (
                self._limits.start_timeout if fields["kind"] == "hello" else self._remaining(exchange, site)
            )

    def _received(self, exchange: Exchange, client_task: ClientTask, fl_ctx: FLContext) -> None:
        site, result, client_task.result = client_task.client.name, client_task.result, None
        with self._changed:
            self._heard[site] = self._last_answer = time.monotonic()
            try:
                if result.get_return_code() != ReturnCode.OK:
                    exchange.miss(site, ERROR_TEXT["crashed"])
                else:
                    exchange.deliver(site, *_unpack(result))
            except BadUpdate as error:
                exchange.miss(site, f"its update was refused: {error}")
            except Exception as error:  # NVFlare would swallow it, and the round would wait for ever
                exchange.miss(site, f"its reply could not be read: {error!r}")
            finally:
                result.clear()  # NVFlare keeps each site's last result
                self._changed.notify_all()


def _unpack(result: Shareable) -> tuple[Any, LazyTensors, int]:
    model = FLModelUtils.from_shareable(result)
    params = model.params or {}
    meta = {FIELDS: model.meta.get(FIELDS), SHAPES: model.meta.get(SHAPES, {})}
    return meta[FIELDS], received_tensors(params, meta[SHAPES]), serialised_size(params, meta)
