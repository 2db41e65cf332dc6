"""Classifies handwritten digits, with NVFlare's Client API alone."""

import argparse
from importlib.resources import files

import numpy as np
import nvflare.client as flare
import torch
from net import Net
from nvflare.client.tracking import SummaryWriter
from torch.nn.functional import cross_entropy

DIGITS = files("sitefold") / "data/digits/digits.csv.gz"  # so that nothing is downloaded


def digits(site: str, sites: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A simulated site's share, as training and test images with their labels. Any other site has them all."""
    rows = torch.from_numpy(np.random.default_rng(0).permutation(np.loadtxt(str(DIGITS), np.int64, delimiter=",")))
    if site.startswith("site-"):
        rows = rows[int(site.removeprefix("site-")) - 1 :: sites]
    test, train = rows.tensor_split([len(rows) // 5])
    return [(part[:, :64].reshape(-1, 1, 8, 8) / 16, part[:, 64]) for part in (train, test)]


@torch.no_grad()
def score(model: Net, images: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    outputs = model(images)
    accuracy = (outputs.argmax(1) == labels).float().mean().item()
    return {"accuracy": accuracy, "loss": cross_entropy(outputs, labels).item(), "samples": len(labels)}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--sites", type=int, required=True)
    flare.init()
    (images, labels), test = digits(flare.get_site_name(), parser.parse_args().sites)
    model, writer = Net(), SummaryWriter()

    while flare.is_running():
        task = flare.receive()
        model.load_state_dict(task.params)
        metrics = score(model, *test)  # of the global model, so before training
        if flare.is_evaluate():
            flare.send(flare.FLModel(metrics=metrics))
            continue

        # Both are made anew in each round, so a restart changes nothing.
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        order = torch.Generator().manual_seed(task.current_round)
        batches = torch.randperm(len(labels), generator=order).split(32)
        for step, rows in enumerate(batches, task.current_round * len(batches) + 1):
            optimizer.zero_grad()
            loss = cross_entropy(model(images[rows]), labels[rows])
            loss.backward()
            optimizer.step()
            writer.add_scalar("loss", loss.item(), step)
        meta = {"NUM_STEPS_CURRENT_ROUND": len(batches)}
        flare.send(flare.FLModel(params=model.state_dict(), metrics=metrics, meta=meta))


if __name__ == "__main__":
    main()
