"""A round with secure aggregation: sites train and hold their updates, and the server learns only their mean."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sitefold.algorithms.base import Strategy
from sitefold.algorithms.chain import UP, Chain
from sitefold.algorithms.update_steps import CheckedUpdate, check_form, check_keys, check_size, norm
from sitefold.client import secure_sum as phases
from sitefold.config.privacy import threshold
from sitefold.errors import BadUpdate, InputError, RunError
from sitefold.lazy import LazyTensors
from sitefold.privacy.announcement import Announcement, digest, statement
from sitefold.privacy.masks import FixedPoint, check_range, why_exposed
from sitefold.privacy.records import adding_to, read_entries
from sitefold.privacy.secure_sum import SHARE_BYTES, UNMASKED_FILE, HeldUpdate, Party, masks_to_cancel
from sitefold.protocol.messages import OwnTensors
from sitefold.server.federation import Answer, Exchange
from sitefold.server.model import GlobalModel
from sitefold.server.rounds import LocalRound, Train, TrainReply
from sitefold.tensors import Update, Weights, model_hash

if TYPE_CHECKING:
    from sitefold.client.site import Site
    from sitefold.server.federation import Federation

_LEAST_WEIGHT_LEFT = 1 / 3  # with less, the sites' rounding would pass the stated bound


class MaskedRound(LocalRound):
    """A site's half. It makes the checks that the server no longer can, and replies with keys in place of tensors."""

    def __init__(self, site: "Site", instruction: Train, tensors: Weights) -> None:
        super().__init__(site, instruction, tensors)
        model, state = self.model, site.state
        given = model.received | state.base(model.layout.frozen)
        if model.layout.own and not site.settings.train.script:
            given |= state.own(OwnTensors())
        self._sent_model = dict(model.received) if site.settings.federation.max_update_norm else None
        told = instruction.model_dump(include={"lineage", "round", "sites", "unfrozen", "origin"})
        job = _job_files(site.spec.app)
        labels = instruction.labels and asdict(instruction.labels)
        self._context = digest(statement("context", told, labels, job, model_hash(given)))

    def _send(self, reply: TrainReply, wire: Weights) -> None:
        site, instruction, federation = self._site, self.instruction, self._site.settings.federation
        if reply.moved:
            raise InputError(
                f"{next(iter(reply.moved))} was held to be fixed and has moved, and a secure sum has no place for it. "
                "Let it train from the start."
            )
        if site.ranks.first and reply.steps != 0:  # an update of zeros would hide nobody's
            parameters = self.model.layout.parameters
            wire = self._capped(wire, parameters) if self._sent_model else wire
            peak = check_range(wire, parameters, federation)
            run = instruction.model_dump(include={"sites", "lineage", "round"})
            run["needed"] = threshold(federation, len(set(instruction.sites)))
            party = Party.begin(site.spec.site, self._context, reply.samples, peak, site.spec.kit, **run)
            HeldUpdate(site.spec.folder / "state", site.spec.ledger, federation).hold(party, wire, parameters)
            reply.announcement = party.own
        site.reply(reply)

    def _capped(self, delta: Weights, parameters: list[str]) -> Weights:
        norms = {key: norm(change) for key, change in delta.items() if change.is_floating_point()}
        chain = Chain(UP, self._site.settings.federation, parameters)
        return dict(chain.review([CheckedUpdate("", 1, delta, {}, norms)], self._sent_model or {})[0].delta)


def _job_files(app: Path) -> dict[str, str]:
    """The hashes of its settings, DeepSpeed's among them, and of its code."""
    files = [*app.glob("config/**/*.toml"), *app.glob("config/**/*.json"), *app.glob("custom/**/*.py")]
    names = sorted(file.relative_to(app).as_posix() for file in files if not file.name.startswith("."))
    return {name: digest((app / name).read_bytes()) for name in names}


def _to_all(sites: Iterable[str], **fields: Any) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(sites, fields)


class SecureUpdateBuffer:
    """The server's half, in place of an `UpdateBuffer`."""

    def __init__(self, exchange: Exchange, federation: "Federation") -> None:
        self._training, self._federation, self._model = exchange, federation, federation.model
        self._settings, self._run = federation.settings.federation, federation.run
        self._needed = threshold(self._settings, len(federation.sites))
        self._record = self._run.folder.checkpoints / UNMASKED_FILE
        self._alive: dict[str, Announcement] = {}
        self._update: Update | None = None
        self.norms: dict[str, float] = {}  # no update's is known
        exchange.check = self._check_announcement

    def _check_announcement(self, site: str, answer: Answer) -> None:
        if site not in self._training.quorum_sites or getattr(answer.reply, "steps", None) == 0:
            return
        if not (told := answer.reply.announcement) or told.site != site:
            raise BadUpdate("it announces no keys of its own")

    def settle(self) -> Iterator[Exchange]:
        training = self._training
        self._alive = {
            s: a.reply.announcement
            for s, a in training.in_order()
            if s in training.quorum_sites and a.reply.announcement
        }
        if len(self._alive) + len(training.quorum_sites & training.faults.keys()) < self._needed:
            self._run.warn(f"Fewer than {self._needed} sites have steps left, which is too few to hide an update in.")
            return
        earlier = next((one["survivors"] for one in read_entries(self._record) if one["round"] == training.round), None)
        for site in [site for site in self._alive if earlier and site not in earlier]:
            del self._alive[site]
            training.refuse(site, "this round was unmasked before without it")
        if len(self._alive) < self._needed:
            causes = "".join(f"\n  {site}: {cause}" for site, cause in training.faults.items())
            raise RunError(f"The secure sum of round {training.round} needs {self._needed} sites, but:{causes}")
        training.tensors = {}
        while True:
            announced = list(self._alive.values())
            numbers = FixedPoint.of(self._settings, self._model.layout.parameters, announced)
            shared, masked = yield from self._gather_masked(announced, numbers)
            if sum(numbers.weights[site] for site in masked) >= _LEAST_WEIGHT_LEFT * sum(numbers.weights.values()):
                break
            fresh = yield from self._ask(phases.NewKeys, _to_all(self._alive), self._check_announcement)
            self._alive = {site: answer.reply.announcement for site, answer in fresh.items()}
        if why := why_exposed(self._settings, announced, masked, self._needed):  # each site checks it too
            raise RunError(f"The secure sum of round {training.round} stays masked: {why}.")
        if earlier and sorted(masked) != earlier:
            raise RunError(
                f"Round {training.round} was unmasked before for {', '.join(earlier)}, and a sum over other sites "
                "would give an update away. Go on with --resume once all of those are back."
            )
        revealed = yield from self._gather_shares(sorted(masked), shared, not earlier)
        masks = masks_to_cancel(announced, shared, masked, revealed)
        weights, places = self._model.weights, {key: place for place, key in enumerate(sorted(self._model.weights))}

        def mean(key: str) -> Any:
            wires = {site: wire[key] for site, wire in masked.items()}
            return numbers.mean(key, places[key], weights[key], wires, masks)

        samples = sum(one.samples for one in announced if one.site in masked)
        self._update = Update("all sites", samples, LazyTensors(weights, mean))
        self.norms = dict.fromkeys(masked, math.nan)

    def _gather_masked(
        self, announced: list[Announcement], numbers: FixedPoint
    ) -> Generator[Exchange, None, tuple[list[str], dict[str, Mapping[str, Any]]]]:
        """The sites that sent shares, and the masked updates of those that then sent one."""
        sites, layout = list(self._alive), self._model.layout

        def check_sealed(site: str, answer: Answer) -> None:
            check_keys(answer.reply.by_site.keys(), set(sites) - {site})

        def check_masked(site: str, answer: Answer) -> None:
            weights = self._model.weights
            check_size(answer.size, [*weights.values(), *(weights[key] for key in layout.buffers)])
            check_keys(answer.tensors.keys(), weights.keys())
            for key, weight in weights.items():
                check_form(key, answer.tensors[key], weight.shape, numbers.wire_type(key))

        shares = yield from self._ask(phases.ShareKeys, _to_all(sites, announced=announced), check_sealed)
        sealed = {to: {"sealed": {s: a.reply.by_site[to] for s, a in shares.items() if s != to}} for to in shares}
        masked = yield from self._ask(phases.SendMasked, sealed, check_masked)
        return list(shares), {site: answer.tensors for site, answer in masked.items()}

    def _gather_shares(
        self, survivors: list[str], shared: list[str], is_first: bool
    ) -> Generator[Exchange, None, dict[str, dict[str, str]]]:
        """A site that drops out from here on has its update in the sum."""

        def check_signed(site: str, answer: Answer) -> None:
            if not answer.reply.signature:
                raise BadUpdate("it has no signature")

        def check_revealed(site: str, answer: Answer) -> None:
            check_keys(answer.reply.by_site.keys(), shared)
            if any(len(share) != 2 * SHARE_BYTES for share in answer.reply.by_site.values()):
                raise BadUpdate("a share has the wrong length")

        told = _to_all(survivors, survivors=survivors)
        confirmed = yield from self._ask(phases.ConfirmSurvivors, told, check_signed, counts=False)
        with adding_to(self._record) as (_, new):
            new += [{"round": self._training.round, "survivors": survivors}] * is_first
        signed = _to_all(confirmed, signatures={site: answer.reply.signature for site, answer in confirmed.items()})
        revealed = yield from self._ask(phases.RevealShares, signed, check_revealed, counts=False)
        return {site: answer.reply.by_site for site, answer in revealed.items()}

    def _ask(
        self, phase: type[Any], fields: Mapping[str, dict[str, Any]], check: Any, counts: bool = True
    ) -> Generator[Exchange, None, dict[str, Answer]]:
        """With `counts`, a site that misses it has missed the round."""
        training, instruct = self._training, partial(self._federation.instruct, round=self._training.round, labels=None)
        exchange = self._federation.exchange({site: instruct(site, phase, **own) for site, own in fields.items()})
        exchange.needed, exchange.check = self._needed, check
        exchange.expects = sum(weight.nbytes for weight in self._model.weights.values()) * (phase is phases.SendMasked)
        yield exchange
        for site, answer in exchange.answers.items():
            training.answers[site] = replace(training.answers[site], size=training.answers[site].size + answer.size)
            training.downloads[site] = training.downloads.get(site, 0) + exchange.downloads.get(site, 0)
        for site, cause in exchange.faults.items() if counts else ():
            del training.answers[site], self._alive[site]
            training.faults[site] = cause
        exchange.require_quorum(f"The secure sum of round {training.round}")
        answers = dict(exchange.in_order())
        exchange.release()
        return answers

    @property
    def has_updates(self) -> bool:
        return self._update is not None

    def suspect(self, before: GlobalModel) -> None:
        return None

    def combine(self, strategy: Strategy, sites: Sequence[str]) -> GlobalModel:
        assert self._update
        update, self._update = self._update, None
        strategy.add(update)
        model = self._model.advanced(strategy.finish(self._model.weights), self._settings.strategy, self.norms)
        del self._model
        return model
