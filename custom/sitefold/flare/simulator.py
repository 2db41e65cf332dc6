"""A run in NVFlare's simulator, with a thread for each site."""

import subprocess
from collections.abc import Generator
from contextlib import suppress

from sitefold.flare.fork_servers import start_fork_servers
from sitefold.flare.staging import ended_early, stage
from sitefold.processes import ProcessTree
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.following import follow
from sitefold.runs.request import RunRequest
from sitefold.settings.job import Job
from sitefold.site.supervisor import EXIT_GRACE
from sitefold.warm_start.client import FOR_FLARE


def simulate(job: Job, folder: RunFolder, request: RunRequest) -> Generator[Event, None, None]:
    sites, log = request.sites or [], folder.logs / "nvflare.log"
    offset = folder.end_of_events()
    with ProcessTree() as tree:
        env = start_fork_servers(job, tree, log=log) | tree.own_temporary_files | {"SITEFOLD_OUT": str(folder.path)}
        # The workspace is scratch: the simulator wipes it, and fails on a path with a space.
        command = ["sitefold.flare.quick_simulator", str(stage(job, request, tree.scratch))]
        command += ["-w", str(tree.scratch / "workspace"), "-c", ",".join(sites), "-t", str(len(sites))]
        simulator = tree.start_module(FOR_FLARE, command, log, env)
        yield from follow(
            folder, offset, lambda: None if simulator.poll() is None else ended_early("The simulator", log)
        )
        # All is saved, and NVFlare's orderly exit takes seconds. Only scripts and further nodes need it.
        if job.outlives_run(sites) and folder.read_result()["status"] == "completed":
            with suppress(subprocess.TimeoutExpired):
                simulator.wait(EXIT_GRACE + 10)
