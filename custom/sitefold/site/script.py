"""The public API for a user's own DDP or DeepSpeed script."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, Subset

from sitefold.data.source import wrap_dataset
from sitefold.data.splits import dirichlet_shares, iid_shares
from sitefold.engines.base import WeightAccess
from sitefold.engines.factory import attach
from sitefold.engines.precision import cast_floats
from sitefold.errors import InputError
from sitefold.evaluate import Evaluation, evaluate, in_eval_mode
from sitefold.messages import Instruction, Note
from sitefold.metrics.score import Score
from sitefold.models.local_tensors import layout_of
from sitefold.ranks import Ranks
from sitefold.rounds.train import LocalRound
from sitefold.seeds import derive_seed
from sitefold.settings.schema import Settings
from sitefold.site.learner import Work
from sitefold.site.loop import training_rounds
from sitefold.site.site import Site
from sitefold.site.spec import SiteSpec
from sitefold.site.worker import Connection, agree_on_spec
from sitefold.tasks.base import Task
from sitefold.tasks.catalog import task_for
from sitefold.tasks.trial import Use, try_task
from sitefold.tensors import Weights

T = TypeVar("T")


@dataclass(frozen=True)
class Round:
    number: int  # from 1
    total: int


class Session:
    """Federates a training script. Make it on every rank, after the model is wrapped.

    `model` is a module, a DistributedDataParallel or a DeepSpeed engine. `optimizer` is reset each round; a
    DeepSpeed engine brings its own. `test_data` holds `(input, label)` pairs to score on. A script that Sitefold
    did not start runs one round alone, with its own weights.
    """

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, test_data: Dataset[Any] | None = None
    ) -> None:
        ranks = Ranks.current(next(model.parameters()).device)
        if ranks.device.type == "cuda":
            torch.cuda.set_device(ranks.device)  # collectives on objects use the current device
        spec = SiteSpec.from_environment()
        self._site: Site | None = None
        self._round: LocalRound | None = None
        spec = spec and agree_on_spec(spec, ranks)
        self._learner = _ScriptModel(spec.settings if spec else Settings(), ranks, model, optimizer, test_data)
        if spec:
            self._site = Site(spec, ranks, Connection.open(spec, ranks), self._learner)

    def rounds(self) -> Iterator[Round]:
        """Yield each round with the global weights, plus what compression left unsent, on every rank. Then `send`."""
        if not (site := self._site):
            yield Round(1, 1)
            return
        for local in training_rounds(site):
            self._round, instruction = local, local.instruction
            # Else a relaunched script would draw the same order and dropout in every round.
            seed = derive_seed(site.settings.seed, "script", instruction.site_index, instruction.round) % 2**32
            for set_seed in (torch.manual_seed, random.seed, np.random.seed):
                set_seed(seed)
            yield Round(instruction.round, site.settings.federation.rounds)

    def send(self, samples: int) -> dict[str, Any]:
        """End the round. `samples`, the size of the whole site's training set, is the update's weight.

        Returns the trained model's score on `test_data`.
        """
        if not self._site:
            self._learner.access.read([])  # for every rank to take rank 0's buffers
            return self._learner.evaluate(confusion=False).score.figures() or {}
        if not self._round or self._round.sent:
            raise InputError("session.send() belongs inside `for ... in session.rounds()`, once in each round.")
        return self._round.send(Work(int(samples), self._learner.could_learn())).local.figures() or {}


class _ScriptModel:
    """A `Learner`."""

    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        test_data: Dataset[Any] | None,
    ) -> None:
        self.settings, self.ranks = settings, ranks
        self.model, self.access = attach(model, optimizer, ranks)
        self._deepspeed = type(model).__module__.startswith("deepspeed")
        self._callable = model.module if isinstance(model, DistributedDataParallel) else model
        self._optimizer = optimizer or getattr(model, "optimizer", None)
        self._notes: list[Note] = []
        self._test = None if test_data is None else wrap_dataset(test_data, collate=settings.data.collate)

    def greet(self, instruction: Instruction) -> None:
        layout_of(self.model, self.settings.model.local)  # so that a wrong pattern is told at the start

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
        setup = {"engine": "deepspeed" if self._deepspeed else "ddp", "ranks": self.ranks.count}
        return {"test_samples": len(self._test or ()), "notes": self._notes, "setup": setup}

    def could_learn(self) -> bool:
        groups = getattr(self._optimizer, "param_groups", None)
        return not groups or any(group.get("lr", 1) != 0 for group in groups)

    def correct_gradients(self, pull: float, offset: Weights, exempt: Collection[str]) -> None:
        assert not pull and not offset, "the settings' checks refuse such an algorithm for a script"

    def evaluate(self, confusion: bool) -> Evaluation:
        if self._test is None:
            return Evaluation(Score())
        size = self.settings.train.batch_size
        return evaluate(self.model, self._forward, self._task, self._test, self.ranks, size, confusion)

    @cached_property
    def _task(self) -> Task:
        assert self._test is not None
        return task_for(self.settings.model, self._test)

    def _forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        return self._callable(*cast_floats(inputs, dtype), **cast_floats(named, dtype))


def share(train: Dataset[T], test: Dataset[T]) -> tuple[Dataset[T], Dataset[T]]:
    """This site's share of two data sets, as `data.split` says. Alone, or on a site's own data, they stay whole."""
    spec = SiteSpec.from_environment()
    if spec and spec.role == "joining":
        raise InputError("sitefold.share() simulates sites on one machine; it cannot serve a site of several nodes.")
    if spec is None or spec.site_count == 1 or spec.settings.data.split == "none":
        return train, test
    data, seed = spec.settings.data, derive_seed(spec.settings.seed, "shares")
    whole = [wrap_dataset(part, collate=data.collate) for part in (train, test)]
    if data.split == "iid":
        shares = [iid_shares(len(samples), spec.site_count, seed + part) for part, samples in enumerate(whole)]
    else:
        train_labels, test_labels = (samples.class_labels() for samples in whole)
        if train_labels is None or test_labels is None:
            raise InputError('data.split = "dirichlet" skews classes, and these labels are not classes. Use "iid".')
        shares = list(dirichlet_shares(train_labels.numpy(), test_labels.numpy(), spec.site_count, data.alpha, seed))
    return Subset(train, shares[0][spec.site_index].tolist()), Subset(test, shares[1][spec.site_index].tolist())


def data_path() -> Path | None:
    """This site's `data.path`; None where it is not set, or the script runs alone."""
    spec = SiteSpec.from_environment()
    path = spec.settings.data.path if spec else None
    return Path(path) if path else None
