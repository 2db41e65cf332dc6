"""The plain PyTorch that the peers share. The network is Sitefold's own class, so the arithmetic is the same."""

import math
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from peers.plan import Plan
from sitefold.models.networks import NETWORKS

CPU = torch.device("cpu")
CLASSES = 10


class Loader(Protocol):
    """One rank's part of one site's data."""

    samples: int  # the whole site's, for training

    def train(self, epoch: int) -> Iterable[tuple[Tensor, Tensor]]: ...

    def test(self) -> Iterable[tuple[Tensor, Tensor]]: ...


def open_loader(plan: Plan, site: int, rank: int = 0, ranks: int = 1, device: torch.device = CPU) -> Loader:
    """Each variant pays for its own imports alone."""
    if plan.our_loader:
        from peers.our_loader import OurLoader

        return OurLoader(plan, site, rank, ranks, device)
    from peers.tutorial_loader import TutorialLoader

    return TutorialLoader(plan, site, rank, ranks, device)


def new_model(plan: Plan) -> nn.Module:
    return NETWORKS[plan.settings["model"]["name"]](CLASSES)


def new_optimizer(plan: Plan, model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), **{key: plan.train[key] for key in ("lr", "momentum", "weight_decay")})


def train_round(plan: Plan, number: int, model: nn.Module, optimizer: torch.optim.SGD, loader: Loader) -> None:
    """Round `number`, counted from 1."""
    device, epochs = next(model.parameters()).device, plan.train["epochs"]
    steps_an_epoch = math.ceil(loader.samples / plan.train["batch_size"])
    model.train()
    for epoch in range((number - 1) * epochs, number * epochs):
        for step, (images, labels) in enumerate(loader.train(epoch), epoch * steps_an_epoch):
            optimizer.param_groups[0]["lr"] = plan.lr(step, epochs * steps_an_epoch)
            optimizer.zero_grad()
            outputs = _forward(plan, model, images.to(device, non_blocking=True))
            functional.cross_entropy(outputs, labels.to(device, non_blocking=True)).backward()
            optimizer.step()


@torch.no_grad()
def score(plan: Plan, model: nn.Module, loader: Loader) -> Tensor:
    """The number of right answers, and of samples."""
    device = next(model.parameters()).device
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    model.eval()
    for images, labels in loader.test():
        counts[0] += (_forward(plan, model, images.to(device)).argmax(1) == labels.to(device)).sum()
        counts[1] += len(labels)
    return counts


def final_accuracy(plan: Plan, weights: dict[str, Tensor]) -> float:
    """Over all sites' test data."""
    model = new_model(plan).to(plan.train["device"])
    model.load_state_dict(weights)
    right, samples = sum(score(plan, model, open_loader(plan, site)) for site in range(plan.sites)).tolist()
    return right / samples


def _forward(plan: Plan, model: nn.Module, images: Tensor) -> Tensor:
    if plan.train["precision"] == "fp32":
        return model(images)
    with torch.autocast(images.device.type, torch.bfloat16):
        return model(images).float()
