"""A job's own code that makes a real site misbehave. SABOTAGE holds {site: {round: deed}} as JSON."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch

from sitefold.rank import AgentLink
from sitefold.runs.folder import read_lines
from sitefold.runtime.spec import SiteSpec

SPOILERS = {
    "nan": lambda fields, tensors, key: tensors[key].view(-1)[-1:].fill_(float("nan")),
    "infinity": lambda fields, tensors, key: tensors[key].view(-1)[:1].fill_(float("inf")),
    "shape": lambda fields, tensors, key: tensors.update({key: tensors[key][:1].clone()}),  # it would broadcast
    "type": lambda fields, tensors, key: tensors.update({key: tensors[key].double()}),
    "missing": lambda fields, tensors, key: tensors.pop(key),
    "extra": lambda fields, tensors, key: tensors.update(stowaway=torch.zeros(1)),
    "zero weight": lambda fields, tensors, key: fields["training"].update(samples=0),
    "negative weight": lambda fields, tensors, key: fields["training"].update(samples=-5),
    "round": lambda fields, tensors, key: fields.update(round=fields["round"] - 1),
}


def loss(outputs, labels):
    return torch.nn.functional.cross_entropy(outputs, labels)


def _send(link, reply, tensors):
    spec = SiteSpec.from_environment()
    deed = json.loads(os.environ.get("SABOTAGE", "{}")).get(spec.site, {}).get(str(reply.round)) if tensors else None
    if deed == "crash":
        raise ZeroDivisionError(f"cannot read {Path('/scans/patient-0042.png')}")
    if deed == "block the record":
        while read_lines(spec.folder / "sent.jsonl")[0][-1]["round"] < reply.round:
            time.sleep(0.01)  # until the agent has recorded the round's step log, so that it fails on the reply
        (spec.folder / "sent.jsonl").unlink()
        (spec.folder / "sent.jsonl").mkdir()
    if deed == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if deed == "hang" or isinstance(deed, int):
        time.sleep(3600 if deed == "hang" else deed)
    if deed in SPOILERS:
        fields = reply.model_dump()
        SPOILERS[deed](fields, tensors, next(iter(tensors)))
        reply = type(reply)(**fields)
    _honest_send(link, reply, tensors)


_honest_send = AgentLink.send
if SiteSpec.from_environment():
    AgentLink.send = _send
    with suppress(OSError):  # ranks that start again find the way clear
        (SiteSpec.from_environment().folder / "sent.jsonl").rmdir()
