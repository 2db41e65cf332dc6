"""The loader of the tutorials: torchvision's transforms, an image at a time, under a DataLoader."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import transforms

from peers.plan import Plan


class Cifar(Dataset):
    """Like torchvision's CIFAR10: decoded pixels in memory, made a PIL image on each access."""

    def __init__(self, folder: Path, part: str, site: int, transform: Callable[[Image.Image], Tensor]) -> None:
        self.pixels = np.load(folder / f"{part}-{site}-pixels.npy")
        self.labels = np.load(folder / f"{part}-{site}-labels.npy").tolist()
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


class TutorialLoader:
    def __init__(self, plan: Plan, site: int, rank: int, ranks: int, device: torch.device) -> None:
        padding = "reflect" if plan.settings["data"]["padding"] == "reflect" else "constant"
        plain = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
        augmented = [transforms.RandomCrop(32, 4, padding_mode=padding), transforms.RandomHorizontalFlip(), *plain]
        train = Cifar(plan.inputs, "train", site, transforms.Compose(augmented))
        test = Cifar(plan.inputs, "test", site, transforms.Compose(plain))
        options = {
            "num_workers": plan.workers,
            "persistent_workers": plan.workers > 0,
            "pin_memory": device.type == "cuda",
        }
        self.samples = len(train)
        self._sampler = DistributedSampler(train, ranks, rank, seed=site)
        self._train = DataLoader(train, plan.train["batch_size"] // ranks, sampler=self._sampler, **options)
        self._test = DataLoader(test, 256, sampler=range(rank, len(test), ranks), **options)

    def train(self, epoch: int) -> Iterable[tuple[Tensor, Tensor]]:
        self._sampler.set_epoch(epoch)
        return self._train

    def test(self) -> Iterable[tuple[Tensor, Tensor]]:
        return self._test
