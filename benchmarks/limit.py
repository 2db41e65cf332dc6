"""The limit: a job's training arithmetic alone, on ready-made batches, with the sites side by side over all cores.

No start-up, loading, scoring or exchange is timed. race.py runs it with a plan file, and reads the seconds.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import torch
from peers import training
from peers.plan import Plan
from torch.nn import functional


def train_site(plan: Plan, site: int, ready: Barrier) -> float:
    torch.set_num_threads(plan.cores)
    batches = list(training.open_loader(plan, site).train(0))
    model = training.new_model(plan)
    model.load_state_dict(torch.load(plan.first_weights))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), plan.train["lr"], plan.train["momentum"], fused=True)

    def train(steps: int) -> None:
        for step in range(steps):
            images, labels = batches[step % len(batches)]
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    train(3)  # the first steps choose the kernels
    ready.wait(timeout=600)
    start = time.perf_counter()
    train(plan.rounds * plan.train["epochs"] * len(batches))
    return time.perf_counter() - start


def main(plan: Plan) -> None:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(plan.sites, context) as pool:
        ready = manager.Barrier(plan.sites)
        sites = [pool.submit(train_site, plan, site, ready) for site in range(plan.sites)]
        Path(plan.out, "seconds.txt").write_text(str(max(site.result() for site in sites)))


if __name__ == "__main__":
    main(Plan.read(sys.argv[1]))
