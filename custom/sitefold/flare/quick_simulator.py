"""NVFlare's simulator, made to fork its workers and to wait less. This relies on its internals.

Left alone it imports itself again and sleeps 3 s for every worker, which is every task when sites take turns. It has
a setting for neither. As a program, this takes the arguments of `nvflare simulator`, or `--worker` and a worker's.
"""

import os
import runpy
import secrets
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from nvflare.client.cell import api as cell_api
from nvflare.fuel.f3.cellnet import connector_manager
from nvflare.fuel.f3.mpm import MainProcessMonitor
from nvflare.fuel.f3.streaming import stream_utils
from nvflare.private.fed.app.simulator import simulator_runner, simulator_worker
from nvflare.private.fed.client import client_runner

from sitefold.forking import FOR_FLARE, fork

MODULE = "sitefold.flare.quick_simulator"
_LOOK_EVERY = 0.02


def hasten_simulator() -> None:
    """Shorten the waits of the simulator's own process, and make it fork its workers."""
    _shorten_sleeps(simulator_runner, 1.0)
    _shorten_sleeps(connector_manager, 0.5)
    simulator_runner.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _start_worker})


def hasten_agent() -> None:
    """Shorten a forked agent's waits, and give it message numbers of its own."""
    _number_streams_afresh()
    _shorten_sleeps(cell_api, 1.0)  # a forked agent often greets its site before their connection is made


def _number_streams_afresh() -> None:
    """Draw a new first message number, or a copy's messages would be dropped as repeats of an earlier copy's."""
    stream_utils.sid_base = secrets.randbits(60)


def _shorten_sleeps(module: ModuleType, seconds: float) -> None:
    """Cut a module's sleeps of this length short. Each waits for something that is then tried until it works."""

    def sleep(asked: float) -> None:
        time.sleep(_LOOK_EVERY if asked == seconds else asked)

    vars(module)["time"] = SimpleNamespace(**vars(time) | {"sleep": sleep})


def _start_worker(command: list[str], env: dict[str, str], **options: Any) -> Any:
    is_worker = command[1:3] == ["-m", simulator_worker.__name__]
    forked = is_worker and fork(FOR_FLARE, [MODULE, "--worker", *command[3:]], env)
    return forked or subprocess.Popen(command, env=env, **options)


def _be_a_worker() -> None:
    _number_streams_afresh()
    _shorten_sleeps(client_runner, 0.5)
    _shorten_sleeps(connector_manager, 0.5)
    # Pulling a small reply piece by piece takes more messages than the rest of a round. A large one goes as tensors.
    os.environ.setdefault("NVFLARE_NP_DOWNLOAD_CHUNK_SIZE", "0")
    arguments = simulator_worker.parse_arguments()
    MainProcessMonitor.run(main_func=simulator_worker.main, run_dir=arguments.workspace, args=arguments)


if __name__ == "__main__":
    if sys.argv[1] == "--worker":
        del sys.argv[1]
        _be_a_worker()
    else:
        sys.path.append(str(Path.cwd()))  # as NVFlare's command does
        hasten_simulator()
        runpy.run_module("nvflare.private.fed.app.simulator.simulator", run_name="__main__")
