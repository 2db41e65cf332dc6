"""`sitefold.Session`: the rounds of a user's own DDP or DeepSpeed script."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from sitefold.errors import InputError
from sitefold.ranks import Ranks
from sitefold.rounds.train import LocalRound
from sitefold.scripts import one_off
from sitefold.scripts.kept_state import KeptState
from sitefold.scripts.learner import Models, OwnScoring, Scoring, ScriptModel
from sitefold.scripts.seeding import own_streams
from sitefold.settings.schema import Settings
from sitefold.site.site import Site, Work, training_rounds
from sitefold.site.spec import SiteSpec
from sitefold.site.worker import Connection, agree_on_spec
from sitefold.tensors import PINNED, Layout, Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    number: int  # from 1
    total: int


class Session:
    """Federates a training script. Make it on every rank, after the model is wrapped. See docs/scripts.md.

    `model` is a module, a DistributedDataParallel, a DeepSpeed engine, or a dict of modules. `optimizer` is one or a
    list; a DeepSpeed engine brings its own. The model is scored on `test_data`, or by `evaluate(model)`, which returns
    `{"samples": n, NAME: value}`. `validation` is either, for other samples: the best model is chosen on it. What
    `state` names stays at the site, and survives a restart. With `seeded=False` each round's random numbers come from
    a secret. With `send_base=False` frozen tensors neither travel nor are saved. A script that Sitefold did not start
    runs one round alone, with its own weights.
    """

    def __init__(
        self,
        model: Models,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        test_data: Dataset[Any] | None = None,
        *,
        evaluate: OwnScoring | None = None,
        validation: Scoring | None = None,
        state: Mapping[str, Any] | None = None,
        seeded: bool = True,
        send_base: bool = True,
    ) -> None:
        if test_data is not None and evaluate:
            raise InputError("test_data is for a model that Sitefold scores itself. With evaluate=, leave it out.")
        ranks = Ranks.current(_device_of(model))
        if ranks.device.type == "cuda":
            torch.cuda.set_device(ranks.device)  # collectives on objects use the current device
        spec = SiteSpec.from_environment()
        self._spec = spec = spec and agree_on_spec(spec, ranks)
        settings = spec.settings if spec else Settings()
        self._learner = learner = ScriptModel(
            settings, ranks, model, optimizer, evaluate or test_data, validation, seeded
        )
        if not send_base:
            setattr(learner.model, PINNED, set(Layout.of(learner.model).frozen))
        self._kept: KeptState | None = None
        if spec and (state is not None or settings.train.keep_optimizer):
            self._kept = KeptState(state or {}, learner.access.optimizers, settings.train.keep_optimizer, ranks.device)
        self._round: LocalRound | None = None
        self._site: Site | None = None
        if spec and spec.role not in one_off.ROLES:
            self._site = Site(spec, ranks, Connection.open(spec, ranks), learner)

    def rounds(self) -> Iterator[Round]:
        """Yield each round with the global weights, plus what compression left unsent, on every rank. Then `send`."""
        self._learner.streams = own_streams(self._learner.ranks)
        if not (site := self._site):
            if self._spec:
                one_off.begin(self._spec, self._learner, self._kept)
            yield Round(1, self._spec.settings.federation.rounds if self._spec else 1)
            return
        if not self._learner.seeded and site.ranks.first:
            log.info("Each round's random numbers come from a secret of this site's, so the run will not repeat.")
        for local in training_rounds(site):
            self._round = local
            if self._kept:
                self._kept.restore(self._stored(local) or self._kept.first)
                self._learner.model.zero_grad()  # a restart would lose what the last round left there
            self._seed()
            yield Round(local.instruction.round, site.settings.federation.rounds)
            if self._kept and local.sent:  # only now, for a scheduler that steps after `send`
                local.hand_in(self._kept.take())
                Connection.holds_update = False

    def send(self, samples: int) -> dict[str, Any]:
        """End the round. `samples`, the size of the whole site's training set, is the update's weight.

        Returns the trained model's score.
        """
        if not self._site:
            if self._spec:
                one_off.end(self._spec, self._learner.ranks)
            self._learner.access.read([])  # for every rank to take rank 0's buffers
            return self._learner.evaluate(confusion=False).score.figures() or {}
        if not self._round or self._round.sent:
            raise InputError("session.send() belongs inside `for ... in session.rounds()`, once in each round.")
        reply = self._round.finish(self._work(int(samples)))
        if reply.stuck and self._site.ranks.first and self._is_plain_lightning():
            raise InputError(
                "This round changed no weight: a Lightning Trainer that has finished does nothing when fit() is called "
                "again. Call sitefold.federate(trainer) before one fit(), in place of the Session and its loop."
            )
        Connection.holds_update = bool(self._kept)
        if not self._kept:
            self._round.hand_in(None)
        return reply.local.figures() or {}

    def _work(self, samples: int) -> Work:
        return Work(samples, self._learner.access.optimizers.could_learn())

    def _is_plain_lightning(self) -> bool:
        packages = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
        return type(self) is Session and any(isinstance(self._learner.model, one.LightningModule) for one in packages)

    def _stored(self, local: LocalRound) -> Weights | None:
        """As of the last update that the server took."""
        return local.shelf.kept_engine_state() if local.instruction.last_joined else None

    def _seed(self) -> None:
        """Else a relaunched script would draw the same order and dropout in every round."""
        if self._round:
            self._learner.seed("script", self._round.instruction.site_index, self._round.instruction.round)


def _device_of(model: Any) -> torch.device:
    modules = model.values() if isinstance(model, Mapping) else [model]
    parameters = (parameter for module in modules if isinstance(module, nn.Module) for parameter in module.parameters())
    return next((parameter.device for parameter in parameters), torch.device("cpu"))
