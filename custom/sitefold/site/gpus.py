"""Which GPUs this process may use, by the names that CUDA_VISIBLE_DEVICES takes, without importing torch."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from sitefold.errors import InputError

_DEVICE_FOLDER = Path("/dev")
_HIDES_THE_REST = re.compile(r"-\d+|none|NoDevFiles|")  # the last word is Slurm's, for a job with no GPU


@dataclass
class _Card:
    index: str
    uuid: str = ""
    instances: list[str] = field(default_factory=list)


def is_mig(gpu: str) -> bool:
    return gpu.startswith("MIG-")


def visible_gpus() -> list[str]:
    """A card in MIG mode counts as its instances."""
    cards = _listed_cards() or [_Card(str(index)) for index, _ in enumerate(_DEVICE_FOLDER.glob("nvidia[0-9]*"))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not cards:
        return [gpu for card in cards for gpu in card.instances or [card.index]]
    gpus = []
    for name in map(str.strip, chosen.split(",")):
        if _HIDES_THE_REST.fullmatch(name):
            break
        gpus += _resolve(name, cards)
    return list(dict.fromkeys(gpus))


def _listed_cards() -> list[_Card]:
    if not shutil.which("nvidia-smi"):
        return []
    cards = []
    for line in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout.splitlines():
        if card := re.match(r"GPU (\d+):(?:.*\(UUID: (\S+)\))?", line):
            cards.append(_Card(card[1], card[2] or ""))
        elif cards and (instance := re.match(r"\s+MIG .*\(UUID: (\S+)\)", line)):
            cards[-1].instances.append(instance[1])
    return cards


def _resolve(name: str, cards: list[_Card]) -> list[str]:
    if not all(card.uuid for card in cards) or name.startswith("MIG-GPU-"):
        return [name]  # nothing to check it against: no listing, or an older form that drivers still take
    found = [card.instances or [name] for card in cards if name == card.index or card.uuid.startswith(name)]
    found += [[instance] for card in cards for instance in card.instances if instance.startswith(name)]
    if len(found) != 1:  # CUDA would drop this name and all after it without a word
        raise InputError(
            f"CUDA_VISIBLE_DEVICES names {name}, which fits {len(found) or 'none'} of this machine's GPUs. "
            "Use a number or a UUID from `nvidia-smi -L`."
        )
    return found[0]
