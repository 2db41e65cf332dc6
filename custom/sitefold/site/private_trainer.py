"""The built-in trainer with `[privacy]`: its steps are private and paid for, and it tells nothing else of them."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sitefold.data.names import name_key
from sitefold.data.public import as_the_site_decides, public_survey
from sitefold.data.source import Source, open_source
from sitefold.engines.base import Engine
from sitefold.errors import InputError
from sitefold.messages import Instruction, StepLog, Survey
from sitefold.privacy.ledger import Ledger
from sitefold.privacy.soundness import check_unchanged, checked_gradients, held_still, moved_without_noise
from sitefold.ranks import Ranks
from sitefold.rounds.train import LocalRound
from sitefold.settings.privacy import check_no_private_validation
from sitefold.settings.schema import Settings
from sitefold.site.learner import Work
from sitefold.site.private_steps import PrivateStepper
from sitefold.site.spec import SiteSpec
from sitefold.site.trainer import Trainer

log = logging.getLogger(__name__)
_WITHHELD = {"skipped_files": 0, "cut_texts": 0, "notes": (), "class_counts": None}


def _names(survey: Survey) -> set[str]:
    return set(map(name_key, survey.classes or ()))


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
        if self._prepared:
            return self.engine
        if self.settings.validates(instruction.first_format):
            check_no_private_validation(self.settings)
        own, told = self._survey(self._open(instruction), instruction), instruction.labels
        # Else the server could learn, from whether the site fails, if any record has a class that it leaves out.
        if not told or not _names(own) <= _names(told) or told.outputs < own.outputs:
            raise InputError("The run lacks some of this site's data.classes. List the same ones as the job does.")
        engine = super().prepare(instruction)
        self._gradients = checked_gradients(engine.model, self.task, self.data.train, self.ranks.device)
        self._gradients.weighing_by(self._training_task)
        rate = self.plan.sample_rate
        planned = self.plan.total_steps * (1 + self.settings.federation.compare_alone)
        if self.ranks.first:
            spec = self._spec
            self._ledger = Ledger(spec.ledger, instruction.lineage, self._privacy, spec.require, rate, planned)
            log.info(
                "Private steps: %d at a sample rate of %.4g, with noise of %.4g.", planned, rate, self._ledger.noise
            )
        self._rate, self._noise = rate, self.ranks.broadcast(self._ledger.noise if self._ledger else 0.0)
        return engine

    def facts(self, details: bool) -> dict[str, Any]:
        return super().facts(details=False) | _WITHHELD | {"privacy": self._ledger and self._ledger.spent()}

    def train(self, local: LocalRound, log_step: Callable[[StepLog], None]) -> Work:
        instruction, wanted = local.instruction, self.plan.steps(local.instruction.round)
        charge = (len(wanted), instruction.run, instruction.round, bool(instruction.last_joined))
        self._paid = self.ranks.broadcast(self._ledger.charge(*charge) if self._ledger else 0)
        before = held_still(self.engine.model)
        work = super().train(local, lambda _: None)  # a step's speed would tell how many samples it drew
        check_unchanged(before, held_still(self.engine.model))
        if moved := local.model.moved():
            raise moved_without_noise(moved[0])
        if is_spent := self._paid < len(wanted):
            self._tell([f"The privacy budget is spent, {self._paid} step(s) into round {instruction.round}."])
        return replace(work, finished=work.finished or is_spent, budget_is_spent=is_spent)

    def _steps_of(self, round_number: int) -> range:
        return self.plan.steps(round_number)[: self._paid]

    def _stepper(self) -> PrivateStepper:
        place = (self.engine, self._gradients, self.data, self.plan, self.ranks, self.settings.data.augment)
        return PrivateStepper(*place, self._rate, self._noise, self._privacy.clip)
