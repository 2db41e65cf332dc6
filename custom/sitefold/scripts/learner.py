"""A script's model, optimizers and scoring, as a site's `Learner`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from sitefold.algorithms.base import load_algorithm
from sitefold.config.schema import Settings
from sitefold.data.base import Samples
from sitefold.data.user_datasets import class_names, wrap_dataset
from sitefold.engines import attach
from sitefold.engines.base import WeightAccess
from sitefold.engines.precision import cast_floats
from sitefold.errors import InputError
from sitefold.metrics.score import Evaluation, Score
from sitefold.models.building import layout_of
from sitefold.plugins import is_own
from sitefold.protocol.messages import Note, RunInfo, Setup, SiteFacts
from sitefold.protocol.summaries import AgreedSchema, Preprocessing, Rules
from sitefold.runtime.ranks import Ranks
from sitefold.scripts.restarts import ALIKE, generators_restored, seed_publicly, seed_secretly
from sitefold.scripts.scoring import ScriptScoring
from sitefold.seeds import derive_seed
from sitefold.tasks.objective import Objective, objective_for
from sitefold.tasks.trial import TrialConditions, try_task
from sitefold.training.evaluation import evaluate, in_eval_mode

Models = nn.Module | Mapping[str, nn.Module]
OwnScoring = Callable[[Any], Mapping[str, Any] | None]
Scoring = Dataset[Any] | OwnScoring
_NO_VALIDATION = (
    "model.best_by and federation.patience choose a model on validation data, and the script gives none apart from "
    "its test data. Add validation= to its sitefold.Session or federate call: a Dataset, or a function like "
    "evaluate=. Or remove those settings, and the last model is kept."
)


class ScriptModel:
    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        model: Models,
        optimizer: Any,
        test: Scoring | None,
        validation: Scoring | None,
        seeded: bool,
    ) -> None:
        self.settings, self.ranks = settings, ranks
        self.access = attach(model, optimizer, ranks)
        self.model = self.access.model
        self._given: Any = model
        self._seeded, self._test_samples, self.rules = seeded, 0, Rules()
        self.streams: Sequence[int] = ALIKE
        self._notes: list[Note] = []
        self._test, self._validation = (
            one if one is None or callable(one) else wrap_dataset(one, collate=settings.data.collate)
            for one in (test, None if validation is test else validation)
        )
        self._classes = class_names(test) or class_names(validation) or settings.data.classes
        self._data = [one for one in (self._test, self._validation) if one is not None and not callable(one)]
        if self._data and isinstance(model, Mapping):
            raise InputError("Sitefold scores a Dataset on one model. For several, give a function, as to evaluate=.")

    @property
    def seeded(self) -> bool:
        """From values that the server knows. The script, job or site may forbid that, as does Opacus's noise."""
        return self._seeded and self.settings.train.seed_script and "opacus" not in sys.modules

    def start(self, run: RunInfo, preprocessing: Preprocessing) -> None:
        layout_of(self.model, self.settings.model.local)  # so that a wrong pattern is told at the start
        if run.rules.best_on_validation and self.settings.validates() and self._validation is None:
            raise InputError(_NO_VALIDATION)
        strategy = self.settings.federation.strategy
        if not is_own(strategy) and load_algorithm(strategy).has_proximal_term:
            self.access.optimizers.check_can_add_proximal_term()

    def summarize(self, run: RunInfo) -> None:
        """A script builds its own model, so the server needs to know nothing of its data."""

    def prepare(self, run: RunInfo, schema: AgreedSchema | None) -> WeightAccess:
        self.rules = run.rules
        if self._data and (data := self._data[0]):
            size = self.settings.train.batch_size
            cut = self.ranks.count > 1 or run.site_count > 1 or len(data) > size
            trial = TrialConditions(size, cuts_training=False, cuts_scoring=cut, rounding=3e-2, test_samples=len(data))
            with in_eval_mode(self.model):
                strict = run.rules.examines_training
                self._notes = try_task(self._task, self._forward, data, self.ranks.device, trial, strict)
        return self.access

    def facts(self, details: bool) -> SiteFacts:
        is_deepspeed = type(self._given).__module__.startswith("deepspeed")
        setup = Setup(engine="deepspeed" if is_deepspeed else "ddp", ranks=self.ranks.count)
        return SiteFacts(test_samples=self._test_samples, notes=tuple(self._notes), setup=setup)

    def evaluate(self, confusion: bool) -> Evaluation:
        found = self._score(self._test, confusion)
        self._test_samples = found.score.samples
        return found

    def validate(self) -> Score:
        return self._score(self._validation, confusion=False).score

    def seed(self, *purpose: int | str) -> None:
        """Collective. Ranks go on drawing alike or apart, as they did when the script began its rounds."""
        streams = self.streams if self.rules.examines_training else ALIKE
        if self.seeded:
            seed_publicly(derive_seed(self.settings.seed, *purpose), streams)
        else:
            seed_secretly(self.ranks, streams)

    def _score(self, on: Samples | OwnScoring | None, confusion: bool) -> Evaluation:
        if on is None:
            return Evaluation(Score())
        if not callable(on):
            size = self.settings.train.batch_size
            return evaluate(self.model, self._forward, self._task, on, self.ranks, size, confusion)
        return ScriptScoring(self.settings, self.ranks, self.rules).evaluate(partial(self._call, on), confusion)

    def _call(self, scoring: OwnScoring) -> Any:
        """With the same draws each time, so that a score depends on the weights alone and changes no later draw."""
        draws = generators_restored(self.ranks.device) if self.seeded else nullcontext()
        with in_eval_mode(self.model), torch.no_grad(), draws:
            if self.seeded:
                self.seed("script's score")
            return scoring(self._given)

    @cached_property
    def _task(self) -> Objective:
        task = objective_for(self.settings.model, self._data[0])
        task.declare(self.settings.data, self._classes, self.rules)
        return task

    def _forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        model = self._given.module if isinstance(self._given, DistributedDataParallel) else self._given
        return model(*cast_floats(inputs, dtype), **cast_floats(named, dtype))
