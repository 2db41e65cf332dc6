"""The readers of the built-in data sets, and the download of CIFAR-10 and MNIST."""

import logging
import pickle
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sitefold.config.declarations import kind_of
from sitefold.config.schema import Data, Model
from sitefold.data import locked
from sitefold.data.base import LoadedData, ResidentSamples
from sitefold.data.images.folder import read_labelled_folder
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.kinds import Cifar10, Downloaded, Mnist
from sitefold.data.names import name_key, some_of
from sitefold.data.splits import choose
from sitefold.errors import InputError
from sitefold.protocol.summaries import DataSummary

TIMEOUT_SECONDS = 5
_TRUTH_TABLE_COPIES = 100

log = logging.getLogger(__name__)


@cache
def _digits_table() -> NDArray:
    return np.loadtxt(Path(__file__).with_name("digits") / "digits.csv.gz", np.int64, delimiter=",")


def read_digits(data: Data, seed: int, model: Model) -> LoadedData:
    """Read Alpaydin and Kaynak's handwritten digits. Every fifth image of each digit is for testing."""
    table = _digits_table()
    pixels, labels = np.rint(table[:, :64] * (255 / 16)).astype(np.uint8), table[:, 64]
    test = np.concatenate([np.flatnonzero(labels == digit)[4::5] for digit in range(10)])
    return _in_memory([pixels.reshape(-1, 8, 8, 1)], labels, test, data, seed)


def read_boolops(data: Data, seed: int, model: Model) -> LoadedData:
    """Make the truth table of AND, OR and XOR: copies to train on, and one more to test."""
    table = [(op, a, b, (a & b, a | b, a ^ b)[op]) for op in range(3) for a in (0, 1) for b in (0, 1)]
    rows = np.array(table * (_TRUTH_TABLE_COPIES + 1), np.int64)
    inputs: list[NDArray] = [rows[:, 0].copy(), rows[:, 1:3].astype(np.float32)]
    return _in_memory(inputs, rows[:, 3], slice(-len(table), None), data, seed)


def read_mnist(data: Data, seed: int, model: Model) -> LoadedData:
    """Read MNIST. An IDX file is its bytes after a header, of 16 for images and 8 for labels."""
    folder = Mnist().find(data) or _download(Mnist(), data)
    try:
        train, train_labels, test, test_labels = (
            np.fromfile(folder / name, np.uint8, offset=16 if "images" in name else 8) for name in Mnist.files
        )
        train, test = train.reshape(len(train_labels), 28, 28, 1), test.reshape(len(test_labels), 28, 28, 1)
    except (OSError, ValueError) as error:
        raise _damaged(folder, f"a file is cut short, or is not MNIST's ({error})") from None
    labels = np.concatenate([train_labels, test_labels])
    return _in_memory([np.concatenate([train, test])], labels, slice(len(train), None), data, seed)


def read_cifar10(data: Data, seed: int, model: Model) -> LoadedData:
    """Read CIFAR-10, from class folders or from its batch files."""
    folder = Cifar10().find(data) or _download(Cifar10(), data)
    if (folder / "train").is_dir():
        return _cifar_from_folders(folder, data, seed)
    pixels, labels = [], []
    for name in Cifar10.files:
        try:
            with (folder / name).open("rb") as file:
                batch = _ArrayUnpickler(file, encoding="latin1").load()
            planes = torch.from_numpy(batch["data"].reshape(len(batch["labels"]), 3, 32, 32).copy())
        except (OSError, EOFError, pickle.UnpicklingError, KeyError, ValueError) as error:
            raise _damaged(folder / name, error) from None
        pixels.append(planes.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1).numpy())
        labels += batch["labels"]
    return _in_memory([np.concatenate(pixels)], np.array(labels), slice(-len(pixels[-1]), None), data, seed)


def _in_memory(inputs: list[NDArray], labels: NDArray, test: NDArray | slice, data: Data, seed: int) -> LoadedData:
    kind, labels, is_test = kind_of(data.name), labels.astype(np.int64), np.zeros(len(labels), np.bool_)
    is_test[test] = True
    preprocessing = ImagePreprocessing.of(data) if kind.has_images else None
    pool = ResidentSamples.of(tuple(map(torch.from_numpy, inputs)), torch.from_numpy(labels), preprocessing)
    sides = choose(labels, is_test, data, seed, identify=None)  # these sets never change, so a position is an identity
    return LoadedData(pool, sides.train, sides.test, DataSummary.of(list(kind.classes or ())))


def _cifar_from_folders(folder: Path, data: Data, seed: int) -> LoadedData:
    loaded = read_labelled_folder(folder, data, seed)
    classes, found = list(Cifar10.classes), loaded.summary.classes or []
    if foreign := [name for name in found if name_key(name) not in classes]:
        raise InputError(f'{folder} is not CIFAR-10: it has the classes {some_of(foreign)}. Set data.name = "folder".')
    mapping = torch.tensor([classes.index(name_key(name)) for name in found])
    return replace(loaded, pool=loaded.pool.relabelled(mapping.take), summary=DataSummary.of(classes), digests=None)


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR-10's files are pickles. This builds their arrays, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it holds {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _damaged(path: Path, reason: object) -> InputError:
    return InputError(f"Cannot read {path}: {reason}. Put a whole copy there, or delete it to download it again.")


def _download(kind: Downloaded, data: Data) -> Path:
    """Fetch a set once, however many processes ask. A file appears in torchvision's layout only once it is whole."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)  # it writes to the terminal, past our own logging
    root = kind.root(data)
    folder = root / kind.folder
    sources, downloader = _sources(kind), pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**20)
    url, scratch = sources[0][0], root / f".{data.name}.partial"
    try:
        # Outside the lock, so that with no network the processes do not wait for each other's timeouts.
        downloader(url, None, None, check_only=True)
        with locked(root / data.name, "SITEFOLD_DATA"):
            if found := kind.find(data):
                return found
            shutil.rmtree(scratch, ignore_errors=True)
            for url, md5 in sources:
                log.info("Downloading %s", url)
                name = url.rpartition("/")[2]
                unpack = pooch.Untar() if name.endswith(".tar.gz") else pooch.Decompress(name=Path(name).stem)
                unpacked = pooch.retrieve(url, f"md5:{md5}", name, scratch, unpack, downloader)
                folder.mkdir(parents=True, exist_ok=True)
                for file in map(Path, [unpacked] if isinstance(unpacked, str) else unpacked):
                    file.replace(folder / file.name)
            shutil.rmtree(scratch)
    except (OSError, ValueError) as error:  # ValueError: the wrong checksum
        cure = "check the network and the disk, and try again"
        raise kind.absent(data, f"the download from {url} failed ({error})", cure) from None
    return folder


def _sources(kind: Downloaded) -> list[tuple[str, str]]:
    """Addresses and checksums, as torchvision keeps them. Its own downloader has no timeout."""
    from torchvision.datasets import CIFAR10, MNIST

    if isinstance(kind, Cifar10):
        return [(CIFAR10.url, CIFAR10.tgz_md5)]
    return [(MNIST.mirrors[0] + file, md5) for file, md5 in MNIST.resources]
