"""A site's agent: it owns the Client API session and has the ranks as its children.

So a rank can crash or hang at any moment without taking the site out of the job. In a deployment nothing that the
ranks print passes through here, because NVFlare streams a site's error log to the server.
"""

import os
import sys
import traceback
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.flare.agent_config import AGENT_CONFIG_FILE, AgentConfig
from sitefold.flare.ast_lock import parse_on_one_thread_at_a_time
from sitefold.flare.wire import FIELDS, LARGE, SHAPES, from_slices, register_tensor_transport, to_slices
from sitefold.messages import Instruction
from sitefold.site.channel import Arrays
from sitefold.site.group import Failure
from sitefold.site.spec import SiteSpec
from sitefold.site.supervisor import Supervisor, record_failure

STEP_LOG = "sitefold.step"


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._supervisor: Supervisor | None = None
        self._spec: SiteSpec
        self._plan_again = True
        self._start()

    def _start(self) -> Failure | None:
        """Planned again after a failed task, so that an operator can correct the site's file while the run goes on."""
        try:
            if self._plan_again:
                self._config.folder.mkdir(parents=True, exist_ok=True)
                spec, placement = self._config.plan()
                if not self._supervisor or spec != self._spec:
                    self.close()
                    self._spec, self._supervisor = spec, Supervisor(spec, placement)
                self._plan_again = False
        except InputError as error:
            return Failure("input", str(error))
        except Exception:
            return Failure("crashed", traceback.format_exc())
        return None

    def serve(self) -> None:
        import nvflare.client as flare  # after the ranks are started, so that their imports run beside this one

        def stream(log: dict[str, Any]) -> None:
            flare.log(STEP_LOG, log, flare.AnalyticsDataType.PARAMETERS)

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
            flare.send(flare.FLModel(params_type=kind, params=params, meta={FIELDS: reply, SHAPES: shapes}))
            del arrays, params

    def _answer(self, task: Instruction, arrays: Arrays, stream: Any) -> tuple[dict[str, Any], Arrays]:
        outcome: Any = self._start()
        if not outcome and self._supervisor:
            outcome = self._supervisor.perform(task, arrays, stream)
        if not isinstance(outcome, Failure):
            return outcome
        self._plan_again = True
        if self._config.simulated:
            print(f"{self._config.site}: {outcome.detail}", flush=True)
        return record_failure(self._config.folder, task, outcome).model_dump(), {}

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()
        self._supervisor = None


def main() -> None:
    parse_on_one_thread_at_a_time()
    agent = Agent(AgentConfig.model_validate_json(Path(AGENT_CONFIG_FILE).read_bytes()))
    try:
        agent.serve()
    finally:
        agent.close()
    sys.stdout.flush()
    os._exit(0)  # NVFlare's threads would keep the executor waiting


if __name__ == "__main__":
    main()
