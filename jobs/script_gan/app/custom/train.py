"""A convolutional GAN, federated by the lines marked `# +`. It still runs alone: python train.py"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sitefold  # +

NOISE = 16


def blobs(count: int, seed: int) -> TensorDataset:
    """Pictures of 8×8 with one bright spot."""
    centres = 2 + 3 * torch.rand(count, 2, 1, 1, generator=torch.Generator().manual_seed(seed))
    places = torch.stack(torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing="ij"))
    return TensorDataset(2 * (-(places - centres).square().sum(1, keepdim=True) / 3).exp() - 1, torch.zeros(count))


def distance(generator: nn.Module, real: torch.Tensor) -> float:
    """Between the real and the made-up pictures, by each pixel's mean and deviation."""
    made = generator(torch.randn(len(real), NOISE, 1, 1, device=real.device))
    return float((made.mean(0) - real.mean(0)).abs().mean() + (made.std(0) - real.std(0)).abs().mean())


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    generator = nn.Sequential(
        nn.ConvTranspose2d(NOISE, 32, 4), nn.BatchNorm2d(32), nn.ReLU(), nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh()
    ).to(device)
    critic = nn.Sequential(nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(32, 1, 4), nn.Flatten(0)).to(device)
    for_generator, for_critic = (torch.optim.Adam(one.parameters(), 2e-3, (0.5, 0.999)) for one in (generator, critic))
    train, test = blobs(2048, seed=0), blobs(512, seed=1)
    train, test = sitefold.share(train, test)  # +
    held_out = torch.stack([picture for picture, _ in test]).to(device)

    def judged(pictures: torch.Tensor, as_real: bool) -> torch.Tensor:
        return nn.functional.softplus(critic(pictures) * (-1 if as_real else 1)).mean()

    def score(models):  # +
        return {"samples": len(test), "distance": distance(generator, held_out)}  # +

    models = {"generator": generator, "critic": critic}  # +
    session = sitefold.Session(models, [for_generator, for_critic], evaluate=score)  # +
    for _ in session.rounds():  # +
        for real, _ in DataLoader(train, 32, shuffle=True):
            made = generator(torch.randn(len(real), NOISE, 1, 1, device=device))
            for_critic.zero_grad()
            (judged(real.to(device), True) + judged(made.detach(), False)).backward()
            for_critic.step()
            for_generator.zero_grad()
            judged(made, True).backward()
            for_generator.step()
        print(session.send(samples=len(train)))  # +


if __name__ == "__main__":
    main()
