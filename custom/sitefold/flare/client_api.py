"""NVFlare's Client API, answered by Sitefold: what `flare.init`, `receive` and `send` reach in a job's script."""

import logging
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from statistics import fmean
from typing import Any

import torch.distributed as dist
from nvflare.apis.fl_constant import FLMetaKey
from nvflare.client import AnalyticsDataType, FLModel, ParamsType
from nvflare.client.api_spec import CLIENT_API_KEY
from nvflare.client.cell.bootstrap import BOOTSTRAP_FILE_ENV_VAR
from nvflare.client.config import ConfigKey
from nvflare.client.converter_utils import convert_params
from nvflare.client.in_process.api import InProcessClientAPI
from nvflare.fuel.data_event.data_bus import DataBus

from sitefold.client.client_api import ClientApiSite
from sitefold.client.scored_weights import WatchedArray, WeightWatch
from sitefold.errors import InputError
from sitefold.protocol.messages import ScalarLog
from sitefold.rank import Connection
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.spec import SiteSpec

log = logging.getLogger(__name__)
_TRAIN, _EVALUATE, _SUBMIT = "train", "validate", "submit_model"
_NUMBERS = (AnalyticsDataType.SCALAR, AnalyticsDataType.SCALARS, AnalyticsDataType.METRIC, AnalyticsDataType.METRICS)
_MOST_TURNS = 3  # of the script's loop with one task
_CALLS_A_TURN = 100_000  # for a loop that spins on is_running() alone, or on receive() alone


@contextmanager
def serving(spec: SiteSpec) -> Iterator[None]:
    """Within it, `flare.init()` finds this site. A script that does not call it is left alone."""
    os.environ.pop(BOOTSTRAP_FILE_ENV_VAR, None)  # it leads to the session of the site's agent
    DataBus().put_data(CLIENT_API_KEY, api := SitefoldClientAPI(spec))
    try:
        yield
        api.finish()
    except AttributeError as error:
        if api.rank in (None, "0") or error.obj is not None or not hasattr(FLModel(), error.name or ""):
            raise
        raise InputError(
            f"The script reads `{error.name}` on rank {api.rank}, where flare.receive() gives None, as under NVFlare. "
            "Read it on rank 0 and broadcast it, or set train.ranks = 1 for a script of one process."
        ) from error
    finally:
        if WeightWatch.current:
            WeightWatch.current.close()


def _exchange_format(spec: SiteSpec) -> str:
    """`train.params_exchange_format`, or else arrays for a script that uses NumPy and has no word of PyTorch's."""
    train = spec.settings.train
    if train.params_exchange_format or not train.script:
        return train.params_exchange_format or "pytorch"
    code = (spec.app / "custom" / train.script).read_bytes()
    return "numpy" if b"numpy" in code and not re.search(rb"torch|lightning|state_dict", code) else "pytorch"


class _SharedAnswers:
    """Gives each rank the answers of rank 0's `is_running()`, in order. No collective, as the others may never ask."""

    def __init__(self, is_first: bool) -> None:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(*address, is_master=is_first, multi_tenant=True, wait_for_workers=False)
        self._keys = (f"sitefold/is_running/{number}" for number in count())

    def tell(self, answer: bool) -> None:
        self._store.set(next(self._keys), str(answer))

    def ask(self) -> bool:
        try:
            self._store.wait([key := next(self._keys)], timedelta(days=20))  # rank 0 may wait long for the server
            return self._store.get(key) == b"True"
        except dist.DistError:  # rank 0 has ended, and the store with it
            return False


class SitefoldClientAPI(InProcessClientAPI):
    """An `APISpec` over a `ClientApiSite`. NVFlare takes one from its data bus only if it has this base class.

    As under NVFlare, ranks after the first receive nothing, and what they send is dropped. But they loop as it does.
    """

    def __init__(self, spec: SiteSpec) -> None:
        self._spec, self._format = spec, _exchange_format(spec)
        exchange = {
            ConfigKey.EXCHANGE_FORMAT: self._format,
            ConfigKey.TRAIN_TASK_NAME: _TRAIN,
            ConfigKey.EVAL_TASK_NAME: _EVALUATE,
            ConfigKey.SUBMIT_MODEL_TASK_NAME: _SUBMIT,
        }
        names = {FLMetaKey.SITE_NAME: spec.joins or spec.site, FLMetaKey.JOB_ID: spec.run_id or spec.role}
        super().__init__({**names, ConfigKey.TASK_EXCHANGE: exchange})
        self._site: ClientApiSite | None = None
        self._task: FLModel | None = None
        self._is_over = self._is_received = self._was_asked = False
        self._turns = self._calls = 0
        self._answers: _SharedAnswers | None = None
        self._scalars: dict[str, list[float]] = {}  # logged, and not yet sent
        self._logged: Counter[str] = Counter()

    def init(self, rank: str | None = None, config: dict[str, Any] | None = None) -> None:
        super().init(os.environ.get("RANK", "0"), config)  # a script may give its local rank, which is 0 on each node
        if self.rank == "0" and not self._site:
            has_server = self._spec.role not in ("checking", "scoring")
            self._site = ClientApiSite(self._spec, Connection.open(self._spec, Ranks()) if has_server else None)

    def is_running(self) -> bool:
        if not self._answers and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._answers = _SharedAnswers(is_first=bool(self._site))
        if self._answers and not self._site:
            return self._answers.ask()
        if self._task and self._is_received:  # its loop has turned with nothing sent
            self._is_received = False
            self._turns += 1
        is_running = not self.stop and self._current() is not None
        if self._answers:
            self._answers.tell(is_running)
        return is_running

    def receive(self, timeout: float | None = None) -> FLModel | None:
        if timeout is not None and not self._task and Connection.link and not Connection.link.ready(timeout):
            return None
        if self._task and not self._is_received:
            self._check_passed_over(self._turns)
        self._is_received = not self.stop and self._current() is not None
        return self._task if self._is_received else None

    def _check_passed_over(self, times: int) -> None:
        """The script comes back to a task that it has not answered. With no branch for scoring, it may train on it."""
        if times >= _MOST_TURNS:
            raise InputError("The script receives one task again and again. Answer each with flare.send().")
        if times:
            self.meta[ConfigKey.TASK_NAME] = _TRAIN

    def _current(self) -> FLModel | None:
        """The task that waits for an answer, or else the next one."""
        if self._task:
            self._calls += 1
            self._check_passed_over(self._calls // _CALLS_A_TURN)
        if self._site and not self._task and not self._is_over:
            params = self._site.next_task()
            self._turns, self._calls, self._was_asked = 0, 0, False
            if params is None:
                self._is_over, self.meta[ConfigKey.TASK_NAME] = True, None
                return None
            self.meta[ConfigKey.TASK_NAME] = _TRAIN if self._site.trains else _EVALUATE
            given = convert_params(params, "pytorch", self._format, {})
            if self._site.watch(params) and self._format == "numpy":
                given = {key: array.view(WatchedArray) for key, array in given.items()}
            self._task = FLModel(
                params=given,
                current_round=max(self._site.round - 1, 0),
                total_rounds=self._spec.settings.federation.rounds,
                meta=dict(self.sys_info),
            )
        return self._task

    def send(self, model: FLModel, clear_cache: bool = True) -> None:
        if not (site := self._site):
            return
        if not self._task or not (self._is_received or self._turns):
            raise InputError("flare.send() has no task to answer. Call flare.receive() first, and send once for each.")
        metrics = {} if model.metrics is None else model.metrics
        metrics = metrics if isinstance(metrics, Mapping) else {"metric": metrics}  # as @flare.evaluate may leave them
        weight = model.meta.get(FLMetaKey.NUM_STEPS_CURRENT_ROUND)
        site.answer(model.params, model.params_type == ParamsType.DIFF, weight, metrics)
        self._task, self._is_received = None, False

    def get_task_name(self) -> str:
        self._was_asked = True
        return super().get_task_name()

    def is_train(self) -> bool:
        # NVFlare's decorators and Lightning callback score what they receive, and then expect to train it. They leave
        # that out only in a script that looks at the kind of task itself.
        is_helper = sys._getframe(2).f_globals["__name__"].startswith("nvflare.")
        if is_helper and self._site:
            self._site.scores_first = True
        if is_helper and self._task and not self._was_asked:
            self.meta[ConfigKey.TASK_NAME] = _TRAIN
        self._was_asked = True
        return super().is_train()

    def is_evaluate(self) -> bool:
        self._was_asked = True
        return super().is_evaluate()

    def log(self, key: str, value: Any, data_type: AnalyticsDataType, **details: Any) -> None:
        """Send numbers to the run's curves, as means of `share.fewest_patients` of them. All else stays in the log."""
        log.info("%s: %s", key, value)
        site, link = self._site, Connection.link
        if not (site and link and site.trains and data_type in _NUMBERS):
            return
        prefix = f"{key}/" if data_type == AnalyticsDataType.SCALARS else ""
        named = {f"{prefix}{name}": one for name, one in value.items()} if isinstance(value, Mapping) else {key: value}
        for name, number in named.items():
            self._logged[name] += 1
            self._scalars.setdefault(name, []).append(float(number))
            if len(self._scalars[name]) >= self._spec.fewest_patients:
                mean, step = fmean(self._scalars.pop(name)), details.get("global_step")
                scalars = {re.sub(r"[^\w./ -]", "_", name)[:200]: mean if math.isfinite(mean) else None}
                step = self._logged[name] if step is None else int(step)
                link.log(ScalarLog(round=site.round, step=step, scalars=scalars))

    def clear(self) -> None:
        """Nothing is held once a task is answered."""

    def finish(self) -> None:
        """The script has ended. Answer what is left of the run, if that needs no training."""
        while self._site and self._current():
            if self._site.trains:
                raise InputError(
                    "The script ended before the run did. It must loop `while flare.is_running()`, and answer each "
                    "flare.receive() with flare.send()."
                )
            self._site.answer(None, False, None, {}, ["ended_early"])
            self._task = None
