"""Flower's ServerApp, and the simulation that runs it.

`run_simulation` starts the same runtime as `flwr run`, and spares Flower the SuperLink and the packing of an app.
"""

import sys
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from peers import flower_client
from peers.plan import Plan


def main(plan_file: str) -> None:
    plan, app = Plan.read(plan_file), ServerApp()

    @app.main()
    def federate(grid: Grid, _: Context) -> None:
        result = FedAvg(min_available_nodes=plan.sites).start(
            grid,
            ArrayRecord(torch.load(plan.first_weights)),
            plan.rounds,
            train_config=ConfigRecord({"plan": plan_file}),
            evaluate_config=ConfigRecord({"plan": plan_file}),
        )
        torch.save(result.arrays.to_torch_state_dict(), Path(plan.out, "final.pt"))

    # Flower's default of 2 cores a client would make the sites take turns on a small machine.
    backend = {
        "client_resources": {"num_cpus": plan.cores, "num_gpus": 0},
        "init_args": {"num_cpus": plan.cores * plan.sites},
    }
    run_simulation(app, flower_client.app, plan.sites, backend_config=backend)


if __name__ == "__main__":
    main(sys.argv[1])
