"""Stock NVFlare's job: its FedAvg recipe with every default left alone."""

import sys
from contextlib import chdir
from pathlib import Path

import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from torch import Tensor

from peers.plan import Plan
from peers.training import CLASSES, new_model


def export(plan: Plan) -> Path:
    with chdir(Path(__file__).parent):  # a recipe's script is named relative to the working folder
        _recipe(plan).export(plan.out)
    return Path(plan.out, "stock")


def _recipe(plan: Plan) -> FedAvgRecipe:
    network = type(new_model(plan))
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=1 --nproc_per_node={plan.train['ranks']}"
    return FedAvgRecipe(
        name="stock",
        model={"class_path": f"{network.__module__}.{network.__name__}", "args": {"outputs": CLASSES}},
        initial_ckpt=str(plan.first_weights),
        min_clients=plan.sites,
        num_rounds=plan.rounds,
        train_script="flare_client.py",
        train_args=str(plan.write()),
        launch_external_process=True,
        command=f"{torchrun} --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0",  # any free port: the sites share a host
    )


def final_weights(plan: Plan) -> dict[str, Tensor]:
    for file in Path(plan.out).rglob("FL_global_model.pt"):
        return torch.load(file)["model"]
    raise RuntimeError("NVFlare saved no model")
