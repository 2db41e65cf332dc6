"""The NVFlare executor at each site: it launches the site's agent under the Client API, and keeps in touch."""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from nvflare.apis.dxo import from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.executors.client_api.backend_spec import ClientAPIBackendSpec
from nvflare.app_common.executors.client_api_executor import ClientAPIExecutor
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from sitefold.config.job import PRIVATE_FILE, in_order
from sitefold.config.requirements import state_folder
from sitefold.data import cache_root
from sitefold.errors import RunError
from sitefold.files import make_private_folder, write_json
from sitefold.flare import context
from sitefold.flare.agent import AGENT_CONFIG_FILE, AgentConfig
from sitefold.flare.context import POC_RUN_FOLDER, PRESENCE_TOPIC, Party, PlainResult, has_filters, make_task_plain
from sitefold.flare.wire import FIELDS, LARGE, allow_slow_site, parse_on_one_thread_at_a_time, register_tensor_transport
from sitefold.forking import command_for
from sitefold.processes import release_freed
from sitefold.protocol.kinds import parse_instruction
from sitefold.protocol.messages import Instruction, Reply
from sitefold.protocol.packing import unpack
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest, inherit_state
from sitefold.runtime.nodes import Failure, tell_further_nodes
from sitefold.runtime.stalls import is_stalled
from sitefold.runtime.supervisor import record_failure, write_to_log
from sitefold.version import PROTOCOL, __version__

log = logging.getLogger("sitefold")
_HEARTBEAT_SECONDS = 2.0
_REPLY_SECONDS = 10.0


class _TakeResults:
    """Makes NVFlare take each result from the agent at once.

    Else the server pulls it from the agent: one that comes too late is never pulled, which blocks the agent for
    good, and an agent that dies in mid-upload ends the server's job.
    """

    def requires_materialized_task_result(self, task_name: str) -> bool:
        return True


class SiteExecutor(ClientAPIExecutor):
    """Passes tasks to the site's agent, which it starts with the first task, and again after it dies."""

    def __init__(self) -> None:
        super().__init__(
            execution_mode="external_process", command=command_for("sitefold.flare.agent"), heartbeat_timeout=120.0
        )
        parse_on_one_thread_at_a_time()
        self._agent_started = self._carries_large = False
        self._ended = threading.Event()
        self._plain: PlainResult | None = None
        self._outgoing: dict[str, object] = {}  # a large reply's tensors
        self._working_since: float | None = None

    def _create_backend(self) -> ClientAPIBackendSpec:
        """NVFlare ends the whole job if the agent dies while its update is fetched. Here that fails only the task."""
        backend = super()._create_backend()
        backend._claim_result_source_failure = lambda: False
        return backend

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            self._party, self._flare = Party.of(fl_ctx), fl_ctx.get_engine()
            self._party.anchor_environment()
            self._party.leave_failure_to_the_server()
            tell_further_nodes(self._party.app, "running")
            # Not `add_component`, which is lost on a site that has no other component, as in the simulator.
            self._flare.get_all_components()["sitefold_take_results"] = _TakeResults()
            allow_slow_site(self._flare.get_cell())
            threading.Thread(target=self._send_heartbeats, daemon=True).start()
            return
        if event_type == EventType.BEFORE_TASK_DATA_FILTER:
            if has_filters(fl_ctx, fl_ctx.get_prop(FLContextKey.TASK_NAME), outgoing=False):
                make_task_plain(fl_ctx.get_prop(FLContextKey.TASK_DATA), fl_ctx)
        elif event_type == EventType.AFTER_TASK_RESULT_FILTER:
            plain, self._plain = self._plain, None
            if (result := fl_ctx.get_prop(FLContextKey.TASK_RESULT)).get_return_code() == ReturnCode.OK:
                if plain:
                    plain.restore(result)
                self._outgoing = from_shareable(result).data if self._carries_large else {}
        elif event_type == EventType.AFTER_SEND_TASK_RESULT:
            if self._outgoing:  # NVFlare would keep the update for as long as the server aggregates
                self._outgoing.clear()
                release_freed()
            # The server holds this call until it has a task, which is quicker and quieter than polling for one.
            self._wait_for_server(fl_ctx, for_task=True)
        elif event_type == EventType.SWAP_IN and not self._agent_started:  # a simulated site, before its first task
            self._wait_for_server(fl_ctx, for_task=True)
        elif event_type in (EventType.END_RUN, EventType.SWAP_OUT):
            self._ended.set()
            tell_further_nodes(self._party.app, "over")
            if event_type == EventType.SWAP_OUT:  # the simulator is about to kill this site's processes
                self._stop_agent(fl_ctx)
        super().handle_event(event_type, fl_ctx)

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        meta, self._plain = from_shareable(shareable).meta, None
        fields = meta[FIELDS]
        if fields.get("protocol") != PROTOCOL:
            log.error(
                "This site has Sitefold %s, and the server has %s, which it cannot work with. Install that version.",
                __version__,
                fields.get("version"),
            )
            return _refusal(Reply(round=fields.get("round", 0), error="version"))
        if meta.get(LARGE):
            self._carries_large = True
            register_tensor_transport()
        if not self._agent_started:
            task = parse_instruction(unpack(fields))
            try:
                config = self._configure_agent(task, meta.get("run_folder"), fl_ctx)
            except RunError as error:  # not raised, as NVFlare streams a site's error log to the server
                return _refusal(record_failure(self._folder, task, Failure("crashed", str(error))))
            if config.is_real and not config.guarded:
                cure = f"To take jobs, run `sitefold site init {self._party.workspace}`, and start this site again."
                log.warning(cure)  # an error would be streamed to the server
                return _refusal(record_failure(self._folder, task, Failure("unsafe", cure)))
            super().handle_event(EventType.START_RUN, fl_ctx)
            self._agent_started = True
        self._working_since = time.time()
        result = super().execute(task_name, shareable, fl_ctx, abort_signal)
        self._working_since = None
        if result.get_return_code() != ReturnCode.OK:
            self._stop_agent(fl_ctx)
        elif has_filters(fl_ctx, task_name, outgoing=True):
            self._plain = PlainResult(result)
        if not self._party.simulated:
            self._wait_for_server(fl_ctx, for_task=False)
        return result

    def _wait_for_server(self, fl_ctx: FLContext, for_task: bool) -> None:
        """Wait until the server answers: a request that NVFlare sends on a dead link blocks the site for 5 minutes."""
        abort = fl_ctx.get_run_abort_signal()
        while not (self._ended.is_set() or (abort and abort.triggered)):
            keep_waiting = self._call_server(waiting=for_task, timeout=_REPLY_SECONDS).get("keep_waiting")
            if keep_waiting is None:  # no reply
                if self._party.simulated:
                    return
                time.sleep(1)
            elif not keep_waiting:
                return

    def _stop_agent(self, fl_ctx: FLContext) -> None:
        super().handle_event(EventType.END_RUN, fl_ctx)
        self._agent_started = False

    def _configure_agent(self, task: Instruction, run_folder: str | None, fl_ctx: FLContext) -> AgentConfig:
        party, request = self._party, RunRequest.read(self._party.app)
        if not party.simulated:  # a real server must not choose where a site writes
            run_folder = os.environ.get(POC_RUN_FOLDER)
        # With data.site, a simulated site has a name that NVFlare might not take.
        site = task.run.sites[task.run.site_index] if party.simulated else party.name
        folder = RunFolder(Path(run_folder)).site(site) if run_folder else state_folder(party.workspace) / task.run.id
        self._folder = folder
        if guarded := (party.job_dir / context.ADMITTED_FILE).exists():
            os.umask(0o077)  # the agent and the ranks inherit it
            make_private_folder(cache_root())
        if request.fork:
            try:
                inherit_state(folder, [folder.with_name(run) for run in request.fork.ancestors])
            except RunError as error:  # ranks that need the state report its absence; the path stays at the site
                write_to_log(folder, str(error))
        config = AgentConfig(
            site=site,
            site_index=task.run.site_index,
            site_count=task.run.site_count,
            app=party.app,
            bases=party.bases,
            private_file=party.workspace / PRIVATE_FILE,
            folder=folder,
            work_folder=party.path_from_environment(context.POC_START_FOLDER) or party.start_folder,
            simulated=party.simulated,
            in_own_poc=POC_RUN_FOLDER in os.environ,
            sites=task.run.sites if party.simulated else in_order(request.sites or party.sites),
            gpus_assigned_by=party.gpus_assigned_by,
            trains=request.purpose == "training",
            filtered=has_filters(fl_ctx, "train", outgoing=True),
            run_id=task.run.id,
            guarded=guarded,
        )
        write_json(party.app / AGENT_CONFIG_FILE, config.model_dump(mode="json"))
        return config

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            with suppress(Exception):  # the server notices silence; there is nothing to do about it here
                self._call_server(waiting=False, timeout=0)
            if self._carries_large:  # the pieces that passed through here
                release_freed()

    def _call_server(self, waiting: bool, timeout: float) -> Shareable:
        with self._flare.new_context() as fl_ctx:
            stalled = (since := self._working_since) is not None and is_stalled(self._folder, since)
            request = Shareable({"waiting": waiting, "stalled": stalled})
            replies = self._flare.send_aux_request(["server"], PRESENCE_TOPIC, request, timeout, fl_ctx, optional=True)
        return (replies or {}).get("server") or Shareable()


def _refusal(reply: Reply) -> Shareable:
    return FLModelUtils.to_shareable(FLModel(metrics={}, meta={FIELDS: reply.model_dump()}))
