"""The built-in trainer: one local round, the same for every job and engine."""

import logging
import math
import time
from dataclasses import asdict
from functools import cached_property

import torch

from sitefold.data.catalog import Survey
from sitefold.data.source import Source, open_source
from sitefold.engines.factory import create_engine, preload
from sitefold.evaluate import Evaluation, evaluate
from sitefold.messages import EXTRA, Instruction, Labels, Reply, StepLog
from sitefold.metrics.score import finite
from sitefold.models.building import build_model
from sitefold.runs.tensor_files import under_prefix, with_prefix
from sitefold.seeds import derive_seed
from sitefold.site.plan import Plan
from sitefold.site.session import SiteSession
from sitefold.site.steps import Stepper
from sitefold.strategies.scaffold import SiteControl
from sitefold.tasks.catalog import task_for
from sitefold.tensors import Layout, Weights

log = logging.getLogger(__name__)
_EVALUATION_BATCHES = 4  # without gradients, this many training batches fit in the same memory


class Trainer(SiteSession):
    _prepared = False

    @cached_property
    def source(self) -> Source:
        source = open_source(self.settings.data, self.settings.seed)
        for note in source.notes() if self.ranks.first else ():
            log.warning(note)
        return source

    def greet(self, task: Instruction) -> Reply:
        survey = self.source.survey()
        preload(self.settings.train.engine)
        if task.labels:
            self.prepare(task)
        return Reply(round=task.round, labels=None if task.labels else Labels(**asdict(survey)))

    def prepare(self, task: Instruction) -> None:
        if self._prepared:
            return
        assert task.labels
        settings, self.outputs = self.settings, task.labels.outputs
        self.data = self.source.site_data(Survey(**task.labels.model_dump()), task.site_index, task.site_count)
        self.model = build_model(settings.model, self.outputs, settings.seed, initial=False)
        self.layout = Layout.of(self.model)
        self.shapes = {key: tensor.shape for key, tensor in self.model.state_dict().items()}
        self.access = self.engine = create_engine(lambda: self.model, settings, self.ranks)
        self.objective = task_for(settings.model, self.data.train)
        seed = derive_seed(settings.seed, "site", task.site_index)
        self.plan = Plan(settings.train, len(self.data.train), self.ranks.count, settings.federation.rounds, seed)
        self._prepared = True
        log.info(
            "%d training and %d test samples, in %s", len(self.data.train), len(self.data.test), self.engine.precision
        )

    def evaluate(self, confusion: bool) -> Evaluation:
        part = math.ceil(self.plan.batch_size / self.ranks.count / self.settings.train.accumulation)
        with self.engine.evaluating() as forward:
            return evaluate(
                self.model, forward, self.objective, self.data.test, self.ranks, part * _EVALUATION_BATCHES, confusion
            )

    def describe(self, task: Instruction) -> Reply:
        train = self.settings.train
        self._facts: dict[str, str | int] = {"engine": train.engine, "ranks": self.ranks.count}
        self._facts |= {"precision": self.engine.precision, "precision_asked": train.precision}
        labels = self.data.train.class_labels() if self.spec.share.class_counts and task.details else None
        return Reply(
            round=task.round,
            test_samples=len(self.data.test),
            skipped_files=self.data.skipped,
            setup=self.setup(**self._facts),
            class_counts=None if labels is None else torch.bincount(labels, minlength=self.outputs).tolist(),
        )

    def run(self) -> None:
        for task in self.training_tasks():
            self._train_round(task)

    def _train_round(self, task: Instruction) -> None:
        train, federation = self.settings.train, self.settings.federation
        strategy = "fedavg" if task.alone else federation.strategy
        stateful = train.keep_optimizer or strategy == "scaffold"
        carried = self.state.carried(task) if stateful and self.ranks.first else {}
        self._control = None
        if strategy == "scaffold":
            self._control = SiteControl(self.extras, self.share_tensors(under_prefix("control/", carried)) or None)
        self.engine.correct_gradients(
            federation.mu if strategy == "fedprox" else 0.0, (self._control.offset() or None) if self._control else None
        )
        self.add_residual()  # after FedProx has taken the global weights for its anchor
        self.engine.reset_optimizer()
        if train.keep_optimizer and task.last_joined:
            self._load_engine_state(carried, buffers=False)
        steps = self.plan.steps(task.round)
        loss = self._take_steps(task, steps)
        elements = self.ranks.gather(self.engine.optimizer_elements())
        if task.round == 1:
            log.info("optimizer elements on this rank: %s", elements[self.ranks.rank])
        self.send_update(
            len(self.data.train),
            steps=len(steps),
            finished=train.max_steps is not None and steps.stop >= train.max_steps,
            train_loss=loss,
            setup=self.setup(**self._facts, optimizer_elements=elements),
        )

    def _take_steps(self, task: Instruction, steps: range) -> float | None:
        """The mean training loss."""
        train = self.settings.train
        horizon = self.plan.total_steps if train.schedule != "constant" else None
        tag = f"{task.origin} {self._facts} {self.settings.deepspeed.zero_stage} {horizon}"
        checkpointing = train.checkpoint_every if not task.alone else None
        first, loss_sum, seen = self._resume_steps(tag) or (steps.start, 0.0, 0)
        stepper = Stepper(
            self.model, self.engine, self.objective, self.data.train, self.plan, self.ranks, self.settings.data.augment
        )
        recent_loss, recent_samples, since = torch.zeros((), device=self.ranks.device), 0, time.monotonic()
        for step, samples, loss in stepper.run(range(first, steps.stop)):
            recent_loss += loss
            recent_samples += samples
            done = step + 1
            logging_now = done % train.log_every == 0 or done == steps.stop
            saving_now = checkpointing and done % checkpointing == 0 and done != steps.stop
            if logging_now or saving_now:  # the only places where the host waits for the device
                recent = sum(self.ranks.gather(float(recent_loss)))
                loss_sum, seen = loss_sum + recent, seen + recent_samples
                if logging_now and self.link and not task.alone:
                    speed = recent_samples / (time.monotonic() - since)
                    self.link.log(self._step_log(task, steps, done, recent / recent_samples, speed))
                if saving_now:
                    self._save_steps(tag, [done, loss_sum, seen])
                recent_loss, recent_samples, since = recent_loss.zero_(), 0, time.monotonic()
        return loss_sum / seen if seen else None

    def _step_log(self, task: Instruction, steps: range, step: int, loss: float, speed: float) -> StepLog:
        return StepLog(
            round=task.round,
            step=step,
            done=step - steps.start,
            steps=len(steps),
            epoch=step / self.plan.steps_an_epoch,
            loss=finite(loss),
            lr=self.plan.lr(step - 1),
            samples_per_second=speed,
        )

    def _save_steps(self, tag: str, position: list[float]) -> None:
        # Buffers are in the engine's state; reading them as weights would give every rank those of rank 0.
        state = self._engine_state()
        weights = self.access.read(self.layout.parameters)
        self.engine.load_state(under_prefix(f"engine/{self.ranks.rank}/", state), buffers=True)
        if self.ranks.first:
            self.state.save_steps(tag, {"position": position}, with_prefix("weights/", weights) | state)

    def _resume_steps(self, tag: str) -> tuple[int, float, int] | None:
        saved = self.state.saved_steps(tag) if self.ranks.first and not self.task.alone else None
        position = self.ranks.broadcast(saved and saved[1]["position"])
        if position:
            tensors = saved[0] if saved else {}
            self.engine.load(self.share_tensors(under_prefix("weights/", tensors)))
            self._load_engine_state(tensors, buffers=True)
            log.info("Going on from the checkpoint after step %d.", position[0])
        return position

    def _engine_state(self) -> Weights:
        states = enumerate(self.ranks.gather(self.engine.state()))
        return {f"engine/{rank}/{key}": tensor for rank, state in states for key, tensor in state.items()}

    def _load_engine_state(self, tensors: Weights, buffers: bool) -> None:
        everyone = self.share_tensors(under_prefix("engine/", tensors))
        self.engine.load_state(under_prefix(f"{self.ranks.rank}/", everyone), buffers)

    def state_to_keep(self) -> Weights:
        return self._engine_state() if self.settings.train.keep_optimizer else {}

    def pack(self, delta: Weights, keep: Weights) -> Weights:
        wire = super().pack(delta, keep)
        if not self._control:
            return wire
        lrs = [self.plan.lr(step) for step in self.plan.steps(self.task.round)]
        moved = {key: delta[key] for key in self.layout.parameters}
        own, change = self._control.finish(moved, lrs, self.settings.train.momentum)
        keep |= with_prefix("control/", own)
        return wire | with_prefix(EXTRA, change)
