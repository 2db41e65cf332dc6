"""The start: sites read their data and agree on the classes, and the server gets the weights to go on from."""

import os
import socket
import uuid
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sitefold.algorithms.base import Strategy, load_algorithm
from sitefold.config.deepspeed_file import file_notes
from sitefold.config.defaults import choose_defaults
from sitefold.data.catalog import agree, known_survey, settled_survey, warnings_of
from sitefold.errors import NotShared, RunError, WrongBase
from sitefold.files import write_error
from sitefold.models.building import layout_of
from sitefold.models.hf.files import lacking, located, sent_folder, sha256
from sitefold.protocol.messages import DataSummary, FileName, Instruction, Pin, Preprocessing, Reply, Sha256
from sitefold.report.formats import size as in_units
from sitefold.runs import audit
from sitefold.runs.checkpoints import Checkpoint, load_tensors, save_tensors
from sitefold.server import personal_models as own_models
from sitefold.server.federation import Exchange, Federation
from sitefold.server.first_model import first_model, notes_on, preprocessing_for
from sitefold.server.model import GlobalModel
from sitefold.tensors import Layout, Weights, to_weight
from sitefold.usercode import add_code_folder

if TYPE_CHECKING:
    from sitefold.client.site import Site

PIECE_BYTES = 64 * 2**20


class HelloReply(Reply):
    labels: DataSummary | None = None  # the site's own, if it was told none
    lacks: tuple[FileName, ...] = ()  # with base.from_server: send these, and greet again


class Hello(Instruction):
    kind: str = "hello"
    flare_task, reply, starts_up = "hello", HelloReply, True
    knows_classes: bool = False  # the job lists them, so no site need name its own
    files_are_sent: bool = False

    def answer(self, site: "Site", tensors: Weights) -> None:
        pin, may_ask = self.preprocessing.pin, site.settings.base.from_server and not self.files_are_sent
        if pin and may_ask and (lacks := set().union(*site.ranks.gather(lacking(pin)))):
            return site.reply(HelloReply(round=self.round, lacks=tuple(sorted(lacks))))
        survey = site.learner.greet(self)
        if self.labels:  # all is agreed, so whatever does not fit can show before the first round
            site.model(self)
        labels = replace(survey, classes=None) if survey and self.knows_classes else survey
        return site.reply(HelloReply(round=self.round, labels=labels))


class FilePiece(Instruction):
    """With `base.from_server`, a piece of an `hf:` model's file. Its one tensor is bytes, under the file's name."""

    kind: str = "base_files"
    flare_task, starts_up = "base_files", True
    offset: int
    is_last: bool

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
        if self.is_last:
            partial.replace(file)
            if sha256(file) != pin.files[name]:
                raise WrongBase(f"{file} arrived with another hash than the run pinned. --resume sends it again.")


class WeightsReply(Reply):
    layout: dict[str, Any]
    base_hash: Sha256 | None = None


class FirstWeights(Instruction):
    kind: str = "weights"
    flare_task, reply = "submit_model", WeightsReply

    def answer(self, site: "Site", tensors: Weights) -> None:
        if not site.settings.train.script or site.has_loaded:  # by now they could be this site's own trained ones
            raise NotShared("The server asks for this site's weights, which only a script gives, before any round.")
        model = site.model(self)
        each = model.access.read_each(model.layout.shared + model.layout.frozen)
        weights = {key: tensor for key, tensor in each if site.ranks.first}
        site.reply(WeightsReply(round=self.round, layout=asdict(model.layout), base_hash=model.base_hash), weights)


def begin(federation: Federation, connected: Sequence[str]) -> Generator[Exchange, None, Strategy]:
    """Open the run, greet the sites, and give the federation its model."""
    run, settings = federation.run, federation.settings
    add_code_folder(run.job.code)
    checkpoint = run.open(connected)
    progress = run.progress
    known = None if settings.train.script else known_survey(settings.data)
    preprocessing = progress.labels.preprocessing if progress.labels else preprocessing_for(settings)
    for note in notes_on(preprocessing, settings.data) + file_notes(settings):
        run.tell(note)
    if not progress.labels and known and (settled := settled_survey(settings)):
        progress.labels = replace(settled, preprocessing=preprocessing, defaults=choose_defaults(settings))
    fields = {"knows_classes": bool(known), "preprocessing": preprocessing}
    hello = yield from _greet(federation, **fields)
    if wanted := {site: answer.reply.lacks for site, answer in hello.in_order() if answer.reply.lacks}:
        yield from _send_base(federation, preprocessing, wanted)
        hello = yield from _greet(federation, **fields, files_are_sent=True)
    if told := {site: answer.reply.labels for site, answer in hello.in_order() if answer.reply.labels}:
        surveys, sites = list(told.values()), list(told)
        if not progress.labels:
            progress.labels = replace(agree(surveys, known, sites, settings.data), preprocessing=preprocessing)
        for warning in warnings_of(progress.labels, surveys, sites):
            run.warn(warning)
        if hello.faults and not known:
            absent = ", ".join(hello.faults)
            run.warn(f"The classes were fixed without {absent}, which cannot bring in a new one later.")
    if checkpoint:
        layout = Layout(**progress.layout)
        start = (load_tensors(run.checkpoints.start)[0] if layout.frozen or layout.own else {}) | checkpoint.weights
    else:
        by_script = settings.train.script
        layout, start = (yield from _ask_for_model(federation, hello)) if by_script else _build(federation, told)
        progress.layout, progress.origin, progress.learned = asdict(layout), uuid.uuid4().hex, False
    federation.model = GlobalModel.of(layout, start)
    if layout.own:
        own_models.announce(run, layout.own)
    chosen = federation.settings.federation  # now with all of the run's defaults
    algorithm = load_algorithm(chosen.strategy)
    strategy = algorithm.server(layout.parameters, chosen)
    if hello.needed < algorithm.fewest_sites:
        run.tell(f"With under {algorithm.fewest_sites} updates, {chosen.strategy} cannot outvote a bad site.")
    if not checkpoint:
        save_tensors(run.checkpoints.start, start)
        run.save(Checkpoint(progress, federation.model.weights, strategy.state_dict()))
    elif progress.round:
        strategy.load_state_dict(checkpoint.strategy)
        federation.broadcast.unsent = checkpoint.unsent
    versions = {site: answer.reply.version for site, answer in hello.in_order()}
    defaults = {"defaults": progress.labels.defaults} if progress.labels and progress.labels.defaults else {}
    sha256 = federation.model.sha256(progress.labels)
    audit.write(run.folder, "ready", round=progress.round, site_versions=versions, model_sha256=sha256, **defaults)
    return strategy


def _greet(federation: Federation, **fields: Any) -> Generator[Exchange, None, Exchange]:
    hello = federation.ask(federation.sites, Hello, **fields)
    yield hello
    hello.require_quorum("The run")
    return hello


def _build(federation: Federation, told: dict[str, DataSummary]) -> tuple[Layout, Weights]:
    run = federation.run
    labels = run.progress.labels
    assert labels
    settings = located(run.job.settings, labels.preprocessing.pin, at_server=True)
    model, run.progress.labels = first_model(settings, labels, list(told.values()))
    run.use_defaults(run.progress.labels.defaults)
    layout, state = layout_of(model, settings.model.local), model.state_dict()
    return layout, {key: to_weight(state[key]) for key in layout.shared + layout.frozen + layout.own}


def _ask_for_model(federation: Federation, hello: Exchange) -> Generator[Exchange, None, tuple[Layout, Weights]]:
    """A user's script builds its own model, so the first site that can gives the first weights."""
    for site, _ in hello.in_order():
        exchange = federation.ask([site], FirstWeights)
        yield exchange
        if answer := exchange.answers.get(site):
            federation.run.progress.base_hash = answer.reply.base_hash
            return Layout(**answer.reply.layout), {key: to_weight(t) for key, t in answer.tensors.items()}
    raise RunError("No site could send the model's first weights.")


def _send_base(
    federation: Federation, preprocessing: Preprocessing, wanted: dict[str, Sequence[str]]
) -> Iterator[Exchange]:
    """`wanted` has the files that each site asked for. One that fails is sent no more."""
    assert preprocessing.pin
    folder = Path(str(located(federation.settings, preprocessing.pin, at_server=True).model.hf))
    sizes = {name: (folder / name).stat().st_size for name in preprocessing.pin.files}
    for site, names in wanted.items():
        total = sum(size for name, size in sizes.items() if name in names)
        federation.run.tell(f"Sending {site} the pretrained model, once: {in_units(total)}.")
    for name, size in sizes.items():
        for offset in range(0, size or 1, PIECE_BYTES):
            if not (sites := [site for site, names in wanted.items() if name in names]):
                break
            piece = torch.from_numpy(np.fromfile(folder / name, np.uint8, PIECE_BYTES, offset=offset))
            is_last = offset + PIECE_BYTES >= size
            exchange = federation.ask(sites, FilePiece, preprocessing=preprocessing, offset=offset, is_last=is_last)
            exchange.tensors, exchange.needed = {site: {name: piece} for site in sites}, 0
            yield exchange
            exchange.release()
            wanted = {site: names for site, names in wanted.items() if site not in exchange.faults}
