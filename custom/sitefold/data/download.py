"""Fetching CIFAR-10 and MNIST into torchvision's layout, once, however many processes ask together."""

import gzip
import hashlib
import http.client
import logging
import shutil
import tarfile
import urllib.request
from pathlib import Path

from sitefold.data import catalog
from sitefold.data.directories import locked
from sitefold.files import replacing
from sitefold.settings.schema import Data

TIMEOUT_SECONDS = 5

log = logging.getLogger(__name__)


def download(data: Data) -> Path:
    """The folder of the set's files. Each appears only once it is whole, so a killed download is never taken up."""
    root = catalog.built_in_root(data)
    folder = root / (catalog.MNIST_FOLDER if data.name == "mnist" else catalog.CIFAR_FOLDER)
    sources = _sources(data.name)
    # Outside the lock, so that with no network the processes do not wait for each other's timeouts.
    _connect(data, sources[0][0]).close()
    with locked(root / data.name, "SITEFOLD_DATA"):
        if found := catalog.find_built_in(data):
            return found
        for url, md5 in sources:
            archive = root / url.rpartition("/")[2]
            _fetch(data, url, md5, archive)
            _unpack(archive, folder)
            archive.unlink()
    return folder


def _sources(name: str) -> list[tuple[str, str]]:
    """Addresses and checksums, as torchvision keeps them. Its own downloader has no timeout."""
    from torchvision.datasets import CIFAR10, MNIST

    if name == "cifar10":
        return [(CIFAR10.url, CIFAR10.tgz_md5)]
    return [(MNIST.mirrors[0] + file, md5) for file, md5 in MNIST.resources]


def _connect(data: Data, url: str) -> http.client.HTTPResponse:
    try:
        return urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS)
    except (OSError, http.client.HTTPException) as error:
        raise _failure(data, url, getattr(error, "reason", error)) from None


def _fetch(data: Data, url: str, md5: str, archive: Path) -> None:
    log.info("Downloading %s", url)
    digest = hashlib.md5(usedforsecurity=False)
    with _connect(data, url) as response, replacing(archive) as scratch, scratch.open("wb") as file:
        while True:
            try:
                block = response.read(2**20)
            except (OSError, http.client.HTTPException) as error:
                raise _failure(data, url, error) from None
            if not block:
                break
            digest.update(block)
            file.write(block)
        if digest.hexdigest() != md5:
            raise _failure(data, url, "what arrived has the wrong checksum")


def _failure(data: Data, url: str, reason: object) -> Exception:
    return catalog.absent_error(data, f"the download from {url} failed ({reason})", "check the network and try again")


def _unpack(archive: Path, folder: Path) -> None:
    if not archive.name.endswith(".tar.gz"):
        with gzip.open(archive) as packed, replacing(folder / archive.stem) as scratch, scratch.open("wb") as file:
            shutil.copyfileobj(packed, file)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if content := tar.extractfile(member):
                with replacing(folder / Path(member.name).name) as scratch:
                    scratch.write_bytes(content.read())
