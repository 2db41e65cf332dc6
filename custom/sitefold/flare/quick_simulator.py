"""Makes NVFlare's simulator fork its workers, and look more often whether one is ready. This relies on its insides.

Left alone it imports itself again and sleeps 3 s for every worker, which is every task when sites take turns. It
has a setting for neither. Run as a module, this is such a worker.
"""

import subprocess
import time
from types import ModuleType, SimpleNamespace
from typing import Any

from nvflare.fuel.f3.cellnet import connector_manager
from nvflare.fuel.f3.mpm import MainProcessMonitor
from nvflare.private.fed.app.simulator import simulator_runner, simulator_worker
from nvflare.private.fed.client import client_runner

from sitefold.warm_start.client import FOR_FLARE, fork

_LOOK_EVERY = 0.02


def hasten_simulator() -> None:
    """In the simulator's own process."""
    _shorten_sleeps(simulator_runner, 1.0)
    simulator_runner.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _start_worker})


def _shorten_sleeps(module: ModuleType, seconds: float) -> None:
    """Those of this length all wait for something that is then tried until it works."""

    def sleep(asked: float) -> None:
        time.sleep(_LOOK_EVERY if asked == seconds else asked)

    vars(module)["time"] = SimpleNamespace(**vars(time) | {"sleep": sleep})


def _start_worker(command: list[str], env: dict[str, str], **options: Any) -> Any:
    if command[1:3] == ["-m", simulator_worker.__name__] and (
        process := fork(FOR_FLARE, [__name__, *command[3:]], env, path=env["PYTHONPATH"].split(":"))
    ):
        return process
    return subprocess.Popen(command, env=env, **options)


if __name__ == "__main__":
    _shorten_sleeps(client_runner, 0.5)
    _shorten_sleeps(connector_manager, 0.5)
    arguments = simulator_worker.parse_arguments()
    MainProcessMonitor.run(main_func=simulator_worker.main, run_dir=arguments.workspace, args=arguments)
