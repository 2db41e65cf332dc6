"""3D segmentation with a Dice loss, federated by the lines marked `# +`. It still runs alone: python train.py"""

import torch
from torch import nn
from torch.utils.data import DataLoader

import sitefold  # +


def scans(count: int, seed: int) -> list[dict]:
    """Noisy volumes, each with one ball to find."""
    generator = torch.Generator().manual_seed(seed)
    places = torch.stack(torch.meshgrid(*[torch.arange(16.0)] * 3, indexing="ij"))
    masks = [
        ((places - 4 - 8 * torch.rand(3, 1, 1, 1, generator=generator)).norm(dim=0) < 4)[None] for _ in range(count)
    ]
    return [
        {"image": mask + 0.6 * torch.randn(mask.shape, generator=generator), "label": mask.float()} for mask in masks
    ]


def block(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Conv3d(before, after, 3, padding=1), nn.InstanceNorm3d(after, affine=True), nn.PReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = block(1, 4), nn.Sequential(block(8, 4), nn.Conv3d(4, 1, 1))
        self.below = nn.Sequential(nn.MaxPool3d(2), block(4, 8), nn.ConvTranspose3d(8, 4, 2, 2))

    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        fine = self.first(volumes)
        return self.last(torch.cat([fine, self.below(fine)], 1))


def dice(found: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Of each volume."""
    return (2 * (found * truth).flatten(1).sum(1) + 1) / ((found + truth).flatten(1).sum(1) + 1)


@torch.no_grad()
def mean_dice(model: nn.Module, data, device: torch.device) -> float:
    each = [dice((model(one["image"].to(device)) > 0).float(), one["label"].to(device)) for one in DataLoader(data)]
    return float(torch.cat(each).mean())


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, test, valid = scans(48, seed=0), scans(12, seed=1), scans(6, seed=2)
    train, test = sitefold.share(train, test)  # +
    model = UNet().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=1)

    def on(data):  # +
        return lambda model: {"samples": len(data), "dice": mean_dice(model, data, device)}  # +

    session = sitefold.Session(model, optimizer, evaluate=on(test), validation=on(valid), state={"lr": plateau})  # +
    for _ in session.rounds():  # +
        model.train()
        for batch in DataLoader(train, 2, shuffle=True):
            optimizer.zero_grad()
            (1 - dice(model(batch["image"].to(device)).sigmoid(), batch["label"].to(device))).mean().backward()
            optimizer.step()
        plateau.step(metric := mean_dice(model.eval(), valid, device))
        session.send(samples=len(train))  # +
        print(f"mean Dice {metric:.3f}")


if __name__ == "__main__":
    main()
