"""The built-in trainer with `[privacy]`: its steps are private and paid for, and it tells nothing else of them.

They are DP-SGD's (Abadi et al., 2016): Poisson sampling, clipping, and noise once for the whole site.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sitefold.data.base import Request
from sitefold.data.names import name_key
from sitefold.data.public import as_the_site_decides, public_survey
from sitefold.data.source import Source, open_source
from sitefold.engines.base import Engine, Loss
from sitefold.errors import InputError
from sitefold.messages import Instruction, StepLog, Survey
from sitefold.privacy.ledger import Ledger
from sitefold.privacy.per_sample import check_unchanged, checked_gradients, clipped_sum, held_still, moved_without_noise
from sitefold.privacy.randomness import Keystream, new_key
from sitefold.ranks import Ranks
from sitefold.rounds.train import LocalRound
from sitefold.settings.privacy import check_no_private_validation
from sitefold.settings.schema import Settings
from sitefold.site.site import Work
from sitefold.site.spec import SiteSpec
from sitefold.site.trainer import Trainer
from sitefold.tasks.base import WeightedSum

log = logging.getLogger(__name__)
_WITHHELD = {"skipped_files": 0, "cut_texts": 0, "notes": (), "class_counts": None}
Part = tuple[Tensor, Tensor | None]  # samples, and with groups each one's patient, numbered from 0


class PrivateTrainer(Trainer):
    def __init__(self, spec: SiteSpec, ranks: Ranks) -> None:
        super().__init__(spec, ranks)
        assert self.settings.privacy
        self._privacy = self.settings.privacy
        self._ledger: Ledger | None = None  # on rank 0

    def _read(self, settings: Settings, instruction: Instruction) -> Source:
        if self._spec.require.asks_privacy:
            settings = as_the_site_decides(settings, self._spec.own_hold_out)
        return open_source(settings.data, settings.seed, "identity", settings.model)

    def _survey(self, source: Source, instruction: Instruction) -> Survey:
        return public_survey(source, self.settings, instruction.site_index, instruction.site_count)

    def prepare(self, instruction: Instruction) -> Engine:
        if self.settings.validates(instruction.first_format):
            check_no_private_validation(self.settings)
        own, told = self._survey(self._open(instruction), instruction), instruction.labels
        # Else the server could learn, from whether the site fails, if any record has a class that it leaves out.
        own_names, names = (set(map(name_key, (survey and survey.classes) or ())) for survey in (own, told))
        if not told or not own_names <= names or told.outputs < own.outputs:
            raise InputError("The run lacks some of this site's data.classes. List the same ones as the job does.")
        engine = super().prepare(instruction)
        self._gradients = checked_gradients(engine.model, self.task, self.data.train, self.ranks.device)
        self._gradients.weighing_by(self._training_task)
        spec, rate, noise = self._spec, self.plan.sample_rate, 0.0
        planned = self.plan.total_steps * (1 + self.settings.federation.compare_alone)
        if self.ranks.first:
            self._ledger = Ledger(spec.ledger, instruction.lineage, self._privacy, spec.require, rate, planned)
            noise = self._ledger.noise
            log.info("Private steps: %d at a sample rate of %.4g, with noise of %.4g.", planned, rate, noise)
        self._noise_multiplier = self.ranks.broadcast(noise)
        return engine

    def facts(self, details: bool) -> dict[str, Any]:
        return super().facts(details=False) | _WITHHELD | {"privacy": self._ledger and self._ledger.spent()}

    def train(self, local: LocalRound, log_step: Callable[[StepLog], None], most_steps: int | None = None) -> Work:
        instruction, wanted = local.instruction, self.plan.steps(local.instruction.round)[:most_steps]
        charge = (len(wanted), instruction.run, instruction.round, bool(instruction.last_joined))
        paid = self.ranks.broadcast(self._ledger.charge(*charge) if self._ledger else 0)
        before = held_still(self.engine.model)
        work = super().train(local, lambda _: None, paid)  # a step's speed would tell how many samples it drew
        check_unchanged(before, held_still(self.engine.model))
        if moved := local.model.moved():
            raise moved_without_noise(moved[0])
        if is_spent := paid < len(wanted):
            self._tell([f"The privacy budget is spent, {paid} step(s) into round {instruction.round}."])
        return replace(work, finished=work.finished or is_spent, budget_is_spent=is_spent)

    def _run_steps(self, steps: range) -> Iterator[tuple[int, int, WeightedSum]]:
        """As `Stepper.run`, but it tells neither the samples drawn nor their loss. Each call has new secrets."""
        drawing, own = Keystream(self.ranks.broadcast(new_key())), Keystream(new_key())
        for_loader, for_steps = tee(self._draw(drawing) for _ in steps)
        # Augmentation and dropout go by a sample's place, which the other samples decide. So they are secret too.
        seeds, augment = Keystream(new_key()), self.settings.data.augment
        requests = (Request(rows, seeds.seed() if augment else None) for parts in for_loader for rows, _ in parts)
        loaded, parameters = self.data.train.batches(requests, self.ranks.device), self._gradients.parameters.values()
        expected = self.plan.sample_rate * self.plan.samples  # the drawn batch's size is a secret
        for step, parts in zip(steps, for_steps, strict=True):
            torch.manual_seed(own.seed())
            sums = [torch.zeros_like(parameter) for parameter in parameters]
            for _, owners in parts:
                torch._foreach_add_(sums, clipped_sum(self._gradients.of(next(loaded))[0], self._privacy.clip, owners))
            if self.ranks.first:
                sums = [(one + self._noise(own, one.shape).to(one.device)).float() for one in sums]
            torch._foreach_div_(sums, expected)
            self.engine.step(self._as_losses(sums), self.plan.lr(step))
            yield step, 0, WeightedSum(torch.zeros(()), 0)

    @cached_property
    def _patients(self) -> Tensor | None:
        groups = self.data.groups
        return None if groups is None else torch.from_numpy(np.unique(groups, return_inverse=True)[1])

    def _noise(self, stream: Keystream, shape: torch.Size) -> Tensor:
        return stream.normal(shape) * (self._noise_multiplier * self._privacy.clip)

    def _draw(self, stream: Keystream) -> list[Part]:
        """This rank's parts of a batch, without the empty ones. A patient's samples lie in one."""
        units = self._patients
        count = self.plan.samples if units is None else int(units.max()) + 1
        chosen = (stream.uniform(count) < self.plan.sample_rate).nonzero().flatten()
        parts = filter(len, self.plan.parts(chosen, self.ranks.rank))
        if units is None:
            return [(part, None) for part in parts]
        members = (torch.isin(units, part).nonzero().flatten() for part in parts)
        return [(rows, units[rows].unique(return_inverse=True)[1]) for rows in members]

    def _as_losses(self, gradients: list[Tensor]) -> list[Loss]:
        """Ones whose gradients add up to these. So any engine reduces, shards and steps them as it would any other."""
        pairs = list(zip(self._gradients.parameters.values(), gradients, strict=True))

        def loss(share: int) -> Loss:
            return lambda _: torch.stack([(parameter * gradient).sum() for parameter, gradient in pairs]).sum() * share

        return [loss(0)] * (self.plan.train.accumulation - 1) + [loss(1)]
