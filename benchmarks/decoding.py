"""Full-size JPEGs to augmented 224 batches on one core: Sitefold against torchvision's ImageFolder pipeline.

python benchmarks/decoding.py "$SITEFOLD_DATA/photos"
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms

from sitefold.config.schema import Data
from sitefold.data.base import Request
from sitefold.data.source import open_source

BATCH = 32


def ours(folder: Path, batches: int) -> tuple[Callable[[], int], set[str]]:
    """A timed run, and the files it draws from."""
    source = open_source(Data(name="folder", path=str(folder), workers=0, crop=True, flip=True), seed=0)
    samples = source.site_data(source.summary(), 0, 1).train

    def run() -> int:
        requests = (Request(torch.randint(len(samples), (BATCH,)), seed) for seed in range(batches))
        return sum(len(batch) for batch in samples.batches(requests, torch.device("cpu")))

    return run, {str(folder / samples.files[row]) for row in samples.rows}


def image_folder(folder: Path, batches: int, files: set[str]) -> Callable[[], int]:
    """As PyTorch's ImageNet example has it, over the same files."""
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    dataset = datasets.ImageFolder(
        folder, transforms.Compose(steps), is_valid_file=files.__contains__, allow_empty=True
    )
    loader = DataLoader(dataset, BATCH, sampler=RandomSampler(dataset, True, batches * BATCH))
    return lambda: sum(len(labels) for _, labels in loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="class folders of photographs")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    folder = arguments.folder.resolve()
    sitefold, files = ours(folder, arguments.batches)
    pipelines = {"Sitefold": sitefold, "ImageFolder": image_folder(folder, arguments.batches, files)}
    rates: dict[str, list[float]] = {name: [] for name in pipelines}
    for _ in range(arguments.runs):
        for name, run in pipelines.items():
            start = time.process_time()
            rates[name].append(run() / (time.process_time() - start))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"Images a second of CPU time, medians of {arguments.runs} runs over {len(files)} files")
    for name, values in rates.items():
        print(f"{name:12} {medians[name]:6.0f}   ({min(values):.0f} to {max(values):.0f})")
    print(f"{'Ratio':12} {medians['Sitefold'] / medians['ImageFolder']:6.2f}")


if __name__ == "__main__":
    main()
