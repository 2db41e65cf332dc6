"""A DDP script, federated by the lines marked `# +`. It still runs alone: torchrun --nproc-per-node 2 train.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import sitefold  # +


def spirals(count: int, seed: int) -> TensorDataset:
    """Points on three interlaced spirals."""
    generator = torch.Generator().manual_seed(seed)
    labels, radius = torch.arange(count) % 3, torch.rand(count, generator=generator) + 0.1
    angle = 4 * radius + labels * 2 * torch.pi / 3 + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(2 * torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)


def main() -> None:
    own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if own_gpu else "cpu")
    if own_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if own_gpu else "gloo")
    torch.manual_seed(0)

    train, test = spirals(3000, seed=0), spirals(600, seed=1)
    train, test = sitefold.share(train, test)  # +
    sampler = DistributedSampler(train)
    loader = DataLoader(train, batch_size=32, sampler=sampler)
    network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    model = DistributedDataParallel(network.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    session = sitefold.Session(model, optimizer, test)  # +
    for _ in session.rounds():  # +
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for inputs, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
                optimizer.step()
        print(session.send(samples=len(train)))  # +

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
