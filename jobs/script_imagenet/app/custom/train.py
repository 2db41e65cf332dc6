"""An ImageNet trainer, federated by the lines marked `# +`. Alone: torchrun --nproc-per-node 2 train.py FOLDER"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision import datasets, models, transforms

import sitefold  # +

parser = argparse.ArgumentParser(description="Train a classifier on class folders")
parser.add_argument("data", nargs="?", help="a folder with train/ and val/ (default: made-up images)")
parser.add_argument("--arch", default="resnet50", choices=models.list_models(models), metavar="NAME")
parser.add_argument("--classes", type=int, default=10)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=256, help="for each rank")
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--workers", type=int, default=0)


def images(args, part: str):
    if not args.data:
        generator = torch.Generator().manual_seed(len(part))
        labels = torch.arange(192 if part == "train" else 50) % args.classes
        colours = torch.stack([labels % 2, labels // 2 % 2, labels // 4], 1)[..., None, None]
        return TensorDataset(torch.randn(len(labels), 3, args.size, args.size, generator=generator) + colours, labels)
    crop = [transforms.RandomResizedCrop(args.size), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(args.size * 8 // 7), transforms.CenterCrop(args.size)]
    scale = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    return datasets.ImageFolder(
        f"{args.data}/{part}", transforms.Compose((crop if part == "train" else centre) + scale)
    )


def train(loader, model, optimizer, scaler, device) -> None:
    model.train()
    for inputs, labels in loader:
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@torch.no_grad()
def validate(loader, model, device) -> dict:
    model.eval()
    sums = torch.zeros(4, device=device)
    for inputs, labels in loader:
        scores, labels = model.module(inputs.to(device)), labels.to(device)
        hits = scores.topk(min(5, scores.shape[1])).indices == labels[:, None]
        loss = nn.functional.cross_entropy(scores, labels, reduction="sum")
        sums += torch.stack([loss, 100 * hits[:, 0].sum(), 100 * hits.sum(), torch.ones_like(labels).sum()])
    dist.all_reduce(sums)
    return dict(zip(("loss", "acc1", "acc5"), (sums[:3] / sums[3]).tolist(), strict=True))


def main() -> None:
    args = parser.parse_args()
    own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if own_gpu else "cpu")
    if own_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if own_gpu else "gloo")

    model = DistributedDataParallel(models.get_model(args.arch, num_classes=args.classes).to(device))
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=30, gamma=0.1)
    scaler = torch.amp.GradScaler(device.type)
    train_set, val_set = images(args, "train"), images(args, "val")
    train_set, val_set = sitefold.share(train_set, val_set)  # +
    sampler, own_share = DistributedSampler(train_set), range(dist.get_rank(), len(val_set), dist.get_world_size())
    train_loader = DataLoader(train_set, args.batch_size, sampler=sampler, num_workers=args.workers, drop_last=True)
    val_loader = DataLoader(val_set, args.batch_size, sampler=own_share, num_workers=args.workers)

    def score(model):  # +
        return {"samples": len(val_set), **validate(val_loader, model, device)}  # +

    session = sitefold.Session(model, optimizer, evaluate=score, state={"lr": scheduler, "amp": scaler})  # +
    for this in session.rounds():  # +
        epoch = this.number - 1  # +
        sampler.set_epoch(epoch)
        train(train_loader, model, optimizer, scaler, device)
        figures = session.send(samples=len(train_set))  # +
        scheduler.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: top-1 {figures['acc1']:.1f}, top-5 {figures['acc5']:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
