"""A DeepSpeed script, federated by the lines marked `# +`. It still runs alone: torchrun --nproc-per-node 2 train.py"""

import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import sitefold  # +

CONFIG = {
    "train_micro_batch_size_per_gpu": 32,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000, "stage3_prefetch_bucket_size": 100_000},
}


def spirals(count: int, seed: int) -> TensorDataset:
    """Points on three interlaced spirals."""
    generator = torch.Generator().manual_seed(seed)
    labels, radius = torch.arange(count) % 3, torch.rand(count, generator=generator) + 0.1
    angle = 4 * radius + labels * 2 * torch.pi / 3 + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(2 * torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)


def main() -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, compiling it takes minutes
    deepspeed.init_distributed()
    torch.manual_seed(0)

    train, test = spirals(3000, seed=0), spirals(600, seed=1)
    train, test = sitefold.share(train, test)  # +
    sampler = DistributedSampler(train)
    loader = DataLoader(train, batch_size=32, sampler=sampler)
    network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    engine, *_ = deepspeed.initialize(model=network, model_parameters=network.parameters(), config=CONFIG)

    session = sitefold.Session(engine, test_data=test)  # +
    for _ in session.rounds():  # +
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for inputs, labels in loader:
                outputs = engine(inputs.to(engine.device))
                engine.backward(nn.functional.cross_entropy(outputs, labels.to(engine.device)))
                engine.step()
        print(session.send(samples=len(train)))  # +

    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
