"""Fetching CIFAR-10 and MNIST into torchvision's layout, once, however many processes ask together."""

import logging
import shutil
from pathlib import Path

import pooch

from sitefold.data import catalog
from sitefold.data.directories import locked
from sitefold.settings.schema import Data

TIMEOUT_SECONDS = 5

log = logging.getLogger(__name__)
pooch.get_logger().setLevel(logging.WARNING)  # it writes to the terminal, past our own logging


def download(data: Data) -> Path:
    """The folder of the set's files. Each appears only once it is whole, so a killed download is never taken up."""
    root = catalog.built_in_root(data)
    folder = root / (catalog.MNIST_FOLDER if data.name == "mnist" else catalog.CIFAR_FOLDER)
    sources, downloader = _sources(data.name), pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**20)
    url, scratch = sources[0][0], root / f".{data.name}.partial"
    try:
        # Outside the lock, so that with no network the processes do not wait for each other's timeouts.
        downloader(url, None, None, check_only=True)
        with locked(root / data.name, "SITEFOLD_DATA"):
            if found := catalog.find_built_in(data):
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
        raise catalog.absent_error(data, f"the download from {url} failed ({error})", cure) from None
    return folder


def _sources(name: str) -> list[tuple[str, str]]:
    """Addresses and checksums, as torchvision keeps them. Its own downloader has no timeout."""
    from torchvision.datasets import CIFAR10, MNIST

    if name == "cifar10":
        return [(CIFAR10.url, CIFAR10.tgz_md5)]
    return [(MNIST.mirrors[0] + file, md5) for file, md5 in MNIST.resources]
