"""What gpu.py holds Sitefold against: cifar10_resnet9 as a plain PyTorch loop, written to be fast.

It has the job's network, batch, augmentation, optimizer and precision. The images stay on the device, a whole epoch is
augmented at once, and the host waits for the device only at an epoch's end. It scores and saves nothing.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sitefold.config.job import LOCAL_SITE, open_job
from sitefold.config.schema import Settings
from sitefold.data.base import ResidentSamples
from sitefold.data.source import open_source
from sitefold.models.networks import ResNet9

SIDE, PAD = 32, 4


def padded_images(settings: Settings, device: torch.device) -> tuple[Tensor, Tensor]:
    """NHWC in [-1, 1], and their labels. Reading them also warms Sitefold's cache."""
    source = open_source(settings.data, settings.seed)
    samples = source.site_data(source.summary(), 0, 1).train
    assert isinstance(samples, ResidentSamples)
    images = samples.inputs[0][samples.rows].to(device).permute(0, 3, 1, 2) / 127.5 - 1
    padded = functional.pad(images, (PAD,) * 4, mode="reflect")
    return padded.permute(0, 2, 3, 1).contiguous(), samples.class_labels().to(device)


def augmented(padded: Tensor, order: Tensor) -> Tensor:
    """A random crop and flip of each image, as NCHW in channels_last."""
    count, device = len(order), padded.device
    lines, columns = torch.randint(2 * PAD + 1, (2, count, 1), device=device) + torch.arange(SIDE, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    return padded[order[:, None, None], lines[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def train_epochs(settings: Settings) -> dict[str, Any]:
    train, device = settings.train, torch.device(settings.train.device)
    torch.manual_seed(settings.seed)
    torch.backends.cudnn.benchmark = True
    padded, labels = padded_images(settings, device)
    model = ResNet9(10).to(device, memory_format=torch.channels_last)
    forward = torch.compile(model, mode="reduce-overhead") if train.compile else model
    optimizer = torch.optim.SGD(
        model.parameters(), train.lr, train.momentum, weight_decay=train.weight_decay, fused=True
    )
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / max(1, train.warmup_steps)))
    seconds, losses = [], []
    for _ in range(settings.federation.rounds):
        started = time.perf_counter()
        order, total = torch.randperm(len(labels), device=device), torch.zeros((), device=device)
        batches = zip(
            augmented(padded, order).split(train.batch_size), labels[order].split(train.batch_size), strict=True
        )
        for images, classes in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=train.precision == "bf16"):
                loss = functional.cross_entropy(forward(images), classes)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            warmup.step()
            total.add_(loss.detach(), alpha=len(classes))
        losses.append(float(total) / len(labels))  # which waits for the device
        seconds.append(time.perf_counter() - started)
    return {"samples": len(labels), "epoch_seconds": seconds, "losses": losses}


if __name__ == "__main__":
    job, overrides, out = sys.argv[1:]
    Path(out).write_text(json.dumps(train_epochs(open_job(job, json.loads(overrides)).site_settings(LOCAL_SITE))))
