"""`base.from_server`: the pinned files of an `hf:` model go to the sites that lack them, a piece at a time."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from sitefold.errors import WrongBase
from sitefold.files import write_error
from sitefold.messages import FileName, Instruction, Pin, Preprocessing, Reply
from sitefold.models.hf.files import located, sent_folder, sha256
from sitefold.report.formats import size as in_units
from sitefold.server.exchange import Exchange
from sitefold.tensors import Weights

if TYPE_CHECKING:
    from sitefold.server.federation import Federation
    from sitefold.site.site import Site

PIECE_BYTES = 64 * 2**20


class FilePieces(Instruction):
    """Its tensors are bytes, by the name of their file."""

    kind: str = "base_files"
    flare_task, starts_up = "base_files", True
    offset: int
    last: list[FileName]  # the files that end with these pieces

    def answer(self, site: "Site", tensors: Weights) -> None:
        pin = self.preprocessing.pin
        if not pin or not site.settings.base.from_server:
            raise WrongBase("The server sends a pretrained model that this site has not asked for.")
        for name, piece in site.ranks.stream(tensors).items():
            if name in pin.files and not int(os.environ.get("LOCAL_RANK", 0)):  # once on each node
                self._store(pin, name, piece, site.spec.site)
        site.ranks.gather(None)
        site.reply(Reply(round=self.round))

    def _store(self, pin: Pin, name: str, piece: torch.Tensor, site: str) -> None:
        file = sent_folder(pin) / name
        partial = file.with_name(f".{name}.{site}.{socket.gethostname()}")  # sites and nodes may share the cache
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab") as content:
                content.truncate(self.offset)
                content.write(piece.numpy().data)
        except OSError as error:
            raise write_error(file, error) from error
        if name in self.last:
            partial.replace(file)
            if sha256(file) != pin.files[name]:
                raise WrongBase(f"{file} arrived with another hash than the run pinned. --resume sends it again.")


def send(
    federation: "Federation", preprocessing: Preprocessing, wanted: Mapping[str, Sequence[str]]
) -> Iterator[Exchange]:
    """`wanted` has the files that each site asked for. One that fails is sent no more."""
    assert preprocessing.pin
    folder = Path(str(located(federation.settings, preprocessing.pin, at_server=True).model.hf))
    sizes = {name: (folder / name).stat().st_size for name in preprocessing.pin.files}
    wanted = {site: [name for name in sizes if name in names] for site, names in wanted.items()}
    for site, names in wanted.items():
        federation.run.tell(f"Sending {site} the pretrained model, once: {in_units(sum(sizes[n] for n in names))}.")
    for group in _groups(sizes):
        for offset in range(0, max(sizes[name] for name in group) or 1, PIECE_BYTES):
            if not (sites := [site for site, names in wanted.items() if set(group) & set(names)]):
                break
            pieces = {n: torch.from_numpy(np.fromfile(folder / n, np.uint8, PIECE_BYTES, offset=offset)) for n in group}
            last = [name for name in group if offset + PIECE_BYTES >= sizes[name]]
            fields = {"preprocessing": preprocessing, "offset": offset, "last": last}
            instructions = {site: federation.instruct(site, FilePieces, None, **fields) for site in sites}
            exchange = federation.exchange(instructions, dict.fromkeys(sites, pieces))
            exchange.needed = 0
            yield exchange
            exchange.release()
            wanted = {site: names for site, names in wanted.items() if site not in exchange.faults}


def _groups(sizes: Mapping[str, int]) -> list[list[str]]:
    """The small files travel together."""
    small = [name for name, size in sizes.items() if size <= PIECE_BYTES // 8]
    return [group for group in [small, *([name] for name in sizes if name not in small)] if group]
