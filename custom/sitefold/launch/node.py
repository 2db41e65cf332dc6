"""A further machine of a site that spans several: started by hand, by NVFlare's Slurm launcher, or by `srun`."""

import sys
import time
from pathlib import Path

from sitefold.errors import InputError, RunError
from sitefold.flare.agent import AGENT_CONFIG_FILE, AgentConfig
from sitefold.flare.allocation import launchers_allocation, state_of_first_node
from sitefold.messages import BAD_INPUT
from sitefold.settings.job import Job, read_private_file, site_of
from sitefold.settings.reading import as_table
from sitefold.site.devices import Allocation, Placement, place_here
from sitefold.site.follower import call_first_node, follow
from sitefold.site.nodes import JOIN_SECONDS
from sitefold.site.spec import SiteSpec

_PAUSE = 1.0


def join_site(job: Job, node: int, private_file: Path | None) -> None:
    """Lend this machine's ranks until the run ends. They start again whenever the first node restarts its own."""
    private = read_private_file(private_file) if private_file else None
    settings = job.site_settings(site_of(job, private_file), private, one_host=False)
    address = settings.train.rendezvous
    if not (address and 0 < node < settings.train.nodes):
        raise InputError(
            f"--node {node} must be from 1 to train.nodes - 1, and train.nodes is {settings.train.nodes}. "
            "Node 0 is the one that NVFlare or `sitefold train` runs on."
        )
    placement = place_here([settings.train])
    spec = SiteSpec(role="joining", site=f"node {node}", table=as_table(settings), app=job.app, folder=Path.cwd())
    print(f"Joining {address} with {placement.describe()}.", flush=True)
    while line := call_first_node(address, lambda: True):
        if not (failure := follow(line, address, node, lambda: (spec, placement, None))):
            return
        if failure.kind in BAD_INPUT:
            raise InputError(failure.detail)
        print("The ranks ended early; waiting for the first node again.", file=sys.stderr, flush=True)


def follow_once(nodes: Allocation, spec: SiteSpec, placement: Placement) -> None:
    """For `sitefold train`, which does not restart its ranks."""
    deadline = time.monotonic() + JOIN_SECONDS
    if not (line := call_first_node(nodes.rendezvous, lambda: time.monotonic() < deadline)):
        raise RunError(f"The first node did not answer at {nodes.rendezvous}. Set MASTER_ADDR to an address of it.")
    if failure := follow(line, nodes.rendezvous, nodes.number, lambda: (spec, placement, None)):
        raise (InputError if failure.kind in BAD_INPUT else RunError)(failure.detail.rstrip())


def serve_allocation() -> None:
    """`sitefold node`, in the job's app folder. It outlasts every failure of the ranks: Slurm would end the site."""
    nodes, app, deadline = launchers_allocation(), Path.cwd(), time.monotonic() + JOIN_SECONDS
    if not nodes or not nodes.number:
        raise InputError(
            "`sitefold node` is the additional_node_command for NVFlare's Slurm launcher. By hand, use `sitefold join`."
        )

    def wanted() -> bool:
        nonlocal deadline
        if state := state_of_first_node(app):
            deadline = time.monotonic() + JOIN_SECONDS
        elif time.monotonic() > deadline:
            raise RunError(f"The first node has not started the job, or does not share {app} with this one.")
        return state != "over"

    def plan() -> tuple[SiteSpec, Placement, Path]:
        config = AgentConfig.model_validate_json((app / AGENT_CONFIG_FILE).read_bytes())
        log_name = f"node-{nodes.number}.log"
        spec, placement = config.plan(log_name)
        return spec.model_copy(update={"role": "joining"}), placement, spec.folder / log_name

    while wanted():
        # A shared file system may show the first node's file only after a while.
        if (app / AGENT_CONFIG_FILE).exists() and (line := call_first_node(nodes.rendezvous, wanted)):
            follow(line, nodes.rendezvous, nodes.number, plan)
        time.sleep(_PAUSE)
