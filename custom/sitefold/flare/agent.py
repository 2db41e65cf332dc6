"""A site's agent: it owns the Client API session and has the ranks as its children.

So a rank can crash or hang at any moment without taking the site out of the job. In a deployment nothing that the
ranks print passes through here, because NVFlare streams a site's error log to the server.
"""

import os
import sys
import traceback
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn

from sitefold.errors import InputError, RunError
from sitefold.files import append_line, make_private_folder, timestamp
from sitefold.flare.agent_config import AGENT_CONFIG_FILE, AgentConfig
from sitefold.flare.ast_lock import parse_on_one_thread_at_a_time
from sitefold.flare.wire import (
    FIELDS,
    LARGE,
    SHAPES,
    from_slices,
    register_tensor_transport,
    serialised_size,
    to_slices,
)
from sitefold.memory import release_freed
from sitefold.messages import Instruction, Reply
from sitefold.site.devices import Placement
from sitefold.site.group import Failure
from sitefold.site.spec import SiteSpec
from sitefold.site.supervisor import Arrays, Supervisor, disk_is_full, record_failure, write_to_log
from sitefold.terminal import printable

STEP_LOG = "sitefold.step"
SENT_FILE = "sent.jsonl"


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._supervisor: Supervisor | None = None
        self._plan: tuple[SiteSpec, Placement]
        self._plan_again = True
        self._start()

    def _start(self) -> Failure | None:
        """Planned again after a failed task, so that an operator can correct the site's file while the run goes on."""
        try:
            if self._plan_again:
                make_private_folder(self._config.folder)
                spec, placement = self._config.plan()
                if not self._supervisor or (spec, placement) != self._plan:
                    self.close()
                    self._plan, self._supervisor = (spec, placement), Supervisor(spec, placement)
                self._plan_again = False
        except InputError as error:
            return Failure(error.kind, str(error))
        except Exception:
            return Failure("crashed", traceback.format_exc())
        return None

    def serve(self) -> None:
        import nvflare.client as flare  # after the ranks are started, so that their imports run beside this one

        def stream(log: dict[str, Any]) -> None:
            self._note_sent("step log", log["round"], {}, log, list(log))
            flare.log(STEP_LOG, log, flare.AnalyticsDataType.PARAMETERS)

        if self._config.simulated:
            from sitefold.flare.quick_simulator import hasten_agent

            hasten_agent()
        flare.init(rank=0)
        while flare.is_running():
            received = flare.receive()
            task = Instruction(**received.meta[FIELDS])
            reply, arrays = self._answer(task, from_slices(received.params or {}, received.meta[SHAPES]), stream)
            params: dict[str, Any]
            params, shapes = to_slices(arrays)
            if received.meta[LARGE] and params:
                import torch

                register_tensor_transport()
                params = {name: torch.from_numpy(piece) for name, piece in params.items()}
            kind = flare.ParamsType.DIFF if flare.get_task_name() == "train" else flare.ParamsType.FULL
            meta = {FIELDS: reply, SHAPES: shapes}
            try:
                self._note_sent("error" if reply["error"] else task.kind, task.round, params, meta, _filled(reply))
            except RunError as error:
                if disk_is_full(self._config.folder, str(error)):
                    params, meta = {}, {FIELDS: Reply(round=task.round, error="disk").model_dump(), SHAPES: {}}
                elif not reply["error"]:
                    raise
            flare.send(flare.FLModel(params_type=kind, params=params, meta=meta))
            del arrays, params
            if received.meta[LARGE]:
                release_freed()

    def _note_sent(self, kind: str, number: int, arrays: Mapping[str, Any], meta: Any, fields: list[str]) -> None:
        """Before it is sent, so that nothing leaves unrecorded."""
        size = {"bytes": serialised_size(arrays, meta), "arrays": len(arrays)}
        line = {"format": 1, "time": timestamp(), "round": number, "kind": kind, **size, "fields": fields}
        append_line(self._config.folder / SENT_FILE, line, private=True)

    def _answer(self, task: Instruction, arrays: Arrays, stream: Any) -> tuple[dict[str, Any], Arrays]:
        outcome: Any = self._start()
        if not outcome and self._supervisor:
            try:
                outcome = self._supervisor.perform(task, arrays, stream)
            except Exception:  # as when there is no room to start the ranks again
                outcome = Failure("crashed", traceback.format_exc())
                with suppress(Exception):
                    self.close()
        if not isinstance(outcome, Failure):
            return outcome
        self._plan_again = True
        if self._config.simulated:
            with suppress(OSError):
                print(printable(f"{self._config.site}: {outcome.detail}"), flush=True)
        return record_failure(self._config.folder, task, outcome).model_dump(), {}

    def close(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            supervisor.close()


def _filled(reply: dict[str, Any]) -> list[str]:
    return [name for name, value in reply.items() if value not in (None, {}, [], ())]


def main() -> NoReturn:
    """It never unwinds: NVFlare's threads would keep the process alive, and the executor waiting for it."""
    status = 1
    try:
        parse_on_one_thread_at_a_time()
        config = AgentConfig.model_validate_json(Path(AGENT_CONFIG_FILE).read_bytes())
        try:
            with closing(Agent(config)) as agent:
                agent.serve()
            status = 0
        except Exception:
            write_to_log(config.folder, f"The agent failed:\n{traceback.format_exc()}")
        sys.stdout.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
