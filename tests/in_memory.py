"""A federation of the real server logic and real trainers in this process, with no transport between them.

It takes a fraction of a second, and is the reference for what a run over NVFlare must give.
"""

from contextlib import contextmanager

import torch

from sitefold.ranks import Ranks
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.server.comparison import all_exchanges
from sitefold.server.federation import Federation
from sitefold.server.run import Run
from sitefold.settings.job import numbered_sites, open_job
from sitefold.settings.reading import as_table
from sitefold.site.links import Assignment
from sitefold.site.spec import SiteSpec
from sitefold.site.trainer import Trainer

QUICK = {"train.ranks": 1, "train.threads": 1, "train.device": "cpu", "train.steps": 4, "federation.rounds": 3}


class OneTask:
    def __init__(self, task, tensors):
        self._waiting = [Assignment(task, {key: tensor.clone() for key, tensor in tensors.items()})]

    def ready(self, seconds):
        return True

    def receive(self):
        return self._waiting.pop() if self._waiting else None

    def send(self, reply, tensors):
        self.fields, self.tensors = reply.model_dump(), dict(tensors)

    def log(self, log):
        pass


@contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def federate(out, settings=None, job="digits_ddp", resume=False, tamper=None, absent=None, backwards=False):
    """`tamper(site, task, reply)` may edit a reply or raise. `absent(site, task)` makes a site miss a task."""
    job, folder = open_job(job, QUICK | (settings or {})), RunFolder(out)
    sites = numbered_sites(job.settings.federation.sites)
    trainers = {
        site: Trainer(
            SiteSpec(
                role="federated",
                site=site,
                table=as_table(job.site_settings(site)),
                app=job.app,
                folder=folder.site(site),
            ),
            Ranks(),
            None,
        )
        for site in sites
    }
    run = Run(job, folder, RunRequest(resume=resume, sites=sites))
    try:
        with one_thread():
            for exchange in all_exchanges(Federation(run), sites):
                for site, task in list(exchange.tasks.items())[:: -1 if backwards else 1]:
                    if absent and absent(site, task):
                        exchange.miss(site, "it is away")
                        continue
                    reply = trainers[site].link = OneTask(task, exchange.tensors[site])
                    trainers[site].run()
                    if tamper:
                        tamper(site, task, reply)
                    exchange.deliver(site, reply.fields, reply.tensors)
    except BaseException as error:
        run.close(error)
        raise
    run.close()
    return out
