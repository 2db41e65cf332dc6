"""A script's model, optimizers and scoring, as a site's `Learner`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from sitefold.data.sample_seeds import globals_restored
from sitefold.data.wrapped import wrap_dataset
from sitefold.engines.base import WeightAccess
from sitefold.engines.factory import attach
from sitefold.engines.precision import cast_floats
from sitefold.errors import InputError
from sitefold.evaluate import Evaluation, evaluate, in_eval_mode
from sitefold.messages import Instruction, Note
from sitefold.metrics.score import Score
from sitefold.models.local_tensors import layout_of
from sitefold.ranks import Ranks
from sitefold.scripts.scoring import from_figures
from sitefold.scripts.seeding import draws_private_noise, seed_publicly
from sitefold.seeds import derive_seed
from sitefold.settings.schema import Settings
from sitefold.tasks.base import Task
from sitefold.tasks.catalog import task_for
from sitefold.tasks.trial import Use, try_task
from sitefold.tensors import Weights

Models = nn.Module | Mapping[str, nn.Module]
OwnScoring = Callable[[Any], Mapping[str, Any] | None]


class ScriptModel:
    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        model: Models,
        optimizer: Any,
        test_data: Dataset[Any] | None,
        own_scoring: OwnScoring | None,
        seeded: bool,
    ) -> None:
        if test_data is not None and (own_scoring or isinstance(model, Mapping)):
            raise InputError("test_data is for one model that Sitefold scores itself. With evaluate=, leave it out.")
        self.settings, self.ranks = settings, ranks
        self.model, self.access = attach(model, optimizer, ranks)
        self._given: Any = model
        self._own_scoring, self._seeded = own_scoring, seeded
        self._notes: list[Note] = []
        self._test = None if test_data is None else wrap_dataset(test_data, collate=settings.data.collate)
        self._test_samples = len(self._test or ())

    @property
    def seeded(self) -> bool:
        """From values that the server knows. The script, the job and the site can each forbid that."""
        return self._seeded and self.settings.train.seed_script and not draws_private_noise()

    def greet(self, instruction: Instruction) -> None:
        layout_of(self.model, self.settings.model.local)  # so that a wrong pattern is told at the start
        if self.settings.federation.strategy == "fedprox":
            self.access.optimizers.check_can_pull()

    def prepare(self, instruction: Instruction) -> WeightAccess:
        if self._test:
            size = self.settings.train.batch_size
            cut = self.ranks.count > 1 or instruction.site_count > 1 or len(self._test) > size
            use = Use(size, cuts_training=False, cuts_scoring=cut, rounding=3e-2)
            with in_eval_mode(self.model):
                self._notes = try_task(
                    self._task, self._forward, self._test, self.ranks.device, use, instruction.first_format
                )
        return self.access

    def facts(self, details: bool) -> dict[str, Any]:
        is_deepspeed = type(self._given).__module__.startswith("deepspeed")
        setup = {"engine": "deepspeed" if is_deepspeed else "ddp", "ranks": self.ranks.count}
        return {"test_samples": self._test_samples, "notes": self._notes, "setup": setup}

    def correct_gradients(self, pull: float, offset: Weights, exempt: Collection[str]) -> None:
        self.access.correct_gradients(pull, offset or None, exempt)

    def evaluate(self, confusion: bool) -> Evaluation:
        if self._own_scoring:
            return self._evaluate_its_own_way(self._own_scoring, confusion)
        if self._test is None:
            return Evaluation(Score())
        size = self.settings.train.batch_size
        return evaluate(self.model, self._forward, self._task, self._test, self.ranks, size, confusion)

    def _evaluate_its_own_way(self, scoring: OwnScoring, confusion: bool) -> Evaluation:
        with in_eval_mode(self.model), torch.no_grad(), self._the_same_draws_each_time():
            returned = scoring(self._given)
        found, ranks_agree = from_figures(returned, self.ranks, self.settings.model.best_by, confusion)
        self._test_samples, self._notes = found.score.samples, [] if ranks_agree else ["ranks_differ"]
        return found

    @contextmanager
    def _the_same_draws_each_time(self) -> Iterator[None]:
        """So that a score depends on the weights alone, and scoring changes no later draw."""
        if not self.seeded:
            yield
            return
        device = self.ranks.device
        with globals_restored(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            seed_publicly(derive_seed(self.settings.seed, "script's score"))
            yield

    @cached_property
    def _task(self) -> Task:
        assert self._test is not None
        return task_for(self.settings.model, self._test)

    def _forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        model = self._given.module if isinstance(self._given, DistributedDataParallel) else self._given
        return model(*cast_floats(inputs, dtype), **cast_floats(named, dtype))
