"""`sitefold join`: a further machine of a site that spans several."""

import sys
import time
from pathlib import Path

from sitefold.errors import InputError
from sitefold.settings.job import Job, read_private_file, site_of
from sitefold.settings.reading import as_table
from sitefold.site.devices import place, usable_cores, visible_gpus
from sitefold.site.group import RankGroup
from sitefold.site.spec import SiteSpec

_LOOK_EVERY = 0.2


def join(job: Job, node: int, private_file: Path | None) -> None:
    """Lend this machine's ranks until the run ends. They start again whenever the first node restarts its own."""
    private = read_private_file(private_file) if private_file else None
    settings = job.site_settings(site_of(job, private_file), private, one_host=False)
    if not 0 < node < settings.train.nodes:
        raise InputError(
            f"--node {node} must be from 1 to train.nodes - 1, and train.nodes is {settings.train.nodes}. "
            "Node 0 is the one that NVFlare or `sitefold train` runs on."
        )
    placement = place(settings.train, visible_gpus(), usable_cores())
    spec = SiteSpec(role="joining", site=f"node {node}", table=as_table(settings), app=job.app, folder=Path.cwd())
    while True:
        print(f"Joining {settings.train.rendezvous} with {placement.describe()}.", flush=True)
        with RankGroup(spec, placement, log=None, node=node) as ranks:
            while not ranks.finished:
                time.sleep(_LOOK_EVERY)
            failure = ranks.failure()
        if not failure:
            return
        if failure.kind == "input":
            raise InputError(failure.detail)
        print("The ranks ended early; waiting for the first node again.", file=sys.stderr, flush=True)
