"""Lightning's Trainer, cut into rounds by its epochs.

It has no public way to validate in the midst of fit(), or to set its counters but from a pickled checkpoint; so this
uses its loops. tests/test_script_trainers.py holds them.
"""

import re
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from sitefold.errors import InputError
from sitefold.scripts.learner import OwnScoring
from sitefold.scripts.trainers import Options, Stateful, Stretches, check_ranks

_STAGE = re.compile(r"^(val|valid|validation)[_/.-]")


def attach(trainer: Any, options: Options) -> None:
    is_old_name = any(kind.__module__.startswith("pytorch_lightning") for kind in type(trainer).__mro__)
    package = import_module("pytorch_lightning" if is_old_name else "lightning.pytorch")
    kinds = package.strategies
    fits = isinstance(trainer.strategy, kinds.DDPStrategy | kinds.SingleDeviceStrategy)
    if not fits or getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise InputError(
            'Sitefold starts the ranks itself. Give the Trainer strategy="auto", "ddp" or a DeepSpeed one.'
        )
    if (trainer.max_epochs or -1) < 1:
        raise InputError("Sitefold spreads a Lightning Trainer's epochs over the rounds. Give it max_epochs.")
    averaging = [getattr(package.callbacks, name, ()) for name in ("WeightAveraging", "StochasticWeightAveraging")]
    if any(isinstance(one, tuple(averaging)) for one in trainer.callbacks):
        raise InputError("Weight averaging would score other weights than those that are sent. Remove that callback.")
    check_ranks(trainer.world_size, 'give the Trainer devices=int(os.environ["LOCAL_WORLD_SIZE"])')
    trainer.callbacks.append(type("Federating", (_Federating, package.Callback), {})(package, options))


class _Federating:
    def __init__(self, package: Any, options: Options) -> None:
        self._package, self._options = package, options
        self._scored: int | None = None  # None but while it scores for Sitefold

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.global_step:
            raise InputError("Sitefold resumes the Trainer itself. Call fit() once, and without ckpt_path.")
        self._trainer = trainer
        kept = {f"scheduler {number}": one.scheduler for number, one in enumerate(trainer.lr_scheduler_configs)}
        kept |= {"trainer": Stateful(self._position, self._go_to), "precision": trainer.precision_plugin}
        score = self._score if trainer.enable_validation else None
        self._stretches = Stretches(
            trainer.strategy.model,
            trainer.optimizers,
            self._options,
            score,
            self._scoring_on,
            kept,
            trainer.max_epochs,
            "epoch(s)",
        )
        loader = trainer.train_dataloader
        self._stretches.begin(loader, getattr(loader, "dataset", None), trainer.num_training_batches)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """Not at the last one's end, which comes before its schedulers' step."""
        self._stretches.turn(trainer.current_epoch)
        if self._stretches.over:
            raise StopIteration  # how its loop over the epochs is ended
        self._stretches.seed_once()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._stretches.turn(trainer.current_epoch, stopping=True)

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        if self._scored is not None:
            self._scored += self._package.utilities.data.extract_batch_size(batch)

    def _counters(self) -> list[Any]:
        loop = self._trainer.fit_loop.epoch_loop
        optimizers = [loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress]
        return [loop.batch_progress, *optimizers]

    def _position(self) -> dict[str, Any]:
        counters, logged = self._counters(), self._trainer.fit_loop.epoch_loop._batches_that_stepped
        return {
            "epoch": self._trainer.current_epoch,
            "logged": logged,
            "counters": [one.state_dict() for one in counters],
        }

    def _go_to(self, position: dict[str, Any]) -> None:
        loop = self._trainer.fit_loop
        if position["epoch"] == self._trainer.current_epoch:
            return
        stages = dict.fromkeys(("ready", "started", "processed", "completed"), position["epoch"])
        loop.epoch_progress.load_state_dict({"total": stages, "current": stages})
        loop.epoch_loop._batches_that_stepped = position["logged"]
        for counter, state in zip(self._counters(), position["counters"], strict=True):
            counter.load_state_dict(state)

    def _scoring_on(self, data: Any) -> OwnScoring:
        """A second validation loop. A Dataset is batched as the Trainer's own data is."""
        trainer, own = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        if not isinstance(data, DataLoader):
            like = trainer.train_dataloader if trainer.val_dataloaders is None else trainer.val_dataloaders
            data = DataLoader(data, getattr(like, "batch_size", 1) or 1, collate_fn=getattr(like, "collate_fn", None))
        loop = type(own)(trainer, own._trainer_fn, own._stage, verbose=False, inference_mode=False)
        loop._data_source.instance = data
        return partial(self._score, loop=loop)

    def _score(self, model: Any, loop: Any = None) -> dict[str, Any]:
        """What validation_step logs, as the mean over the ranks, whether or not it was synchronised."""
        trainer, kinds, self._scored = self._trainer, self._package.callbacks, 0
        callbacks, unwanted = trainer.callbacks, (kinds.Checkpoint, kinds.EarlyStopping, kinds.ProgressBar)
        trainer.callbacks, trainer.validating = [one for one in callbacks if not isinstance(one, unwanted)], True
        epochs, own_loop = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop
        try:
            epochs.val_loop = loop or own_loop
            with _without_repeats(epochs.val_loop) as copies:
                logged = epochs.val_loop.run()
            dataset = getattr(trainer.val_dataloaders, "dataset", None)  # its batches are only counted by their shapes
        finally:
            trainer.callbacks, trainer.training, epochs.val_loop = callbacks, True, own_loop
        own = {_STAGE.sub("", name): float(value) for figures in logged for name, value in figures.items()}
        everyone, self._scored = self._stretches.ranks.gather((self._scored or 0, own)), None
        samples = sum(count for count, _ in everyone)
        means = {name: sum(count * figures[name] for count, figures in everyone) / max(samples, 1) for name in own}
        return means | {"samples": min(samples // copies, len(dataset) if isinstance(dataset, Sized) else samples)}


@contextmanager
def _without_repeats(loop: Any) -> Iterator[int]:
    """Where a sampler would repeat samples to fill its ranks, each rank scores them all. Yields how many ranks do."""
    loop.setup_data()
    loaders = loop._combined_loader.flattened
    samplers = [getattr(loader, "sampler", None) for loader in loaders]
    shared: list[Any] = [one for one in samplers if isinstance(one, DistributedSampler)]
    uneven = len(shared) == len(loaders) and any(one.total_size != len(one.dataset) for one in shared)
    if not uneven or loop._max_batches != list(map(len, loaders)):
        yield 1
        return
    with ExitStack() as undo:
        undo.callback(setattr, loop, "_max_batches", loop._max_batches)
        for one in shared:
            undo.callback(vars(one).update, dict(vars(one)))
            one.rank, one.num_replicas, one.num_samples, one.total_size = 0, 1, len(one.dataset), len(one.dataset)
        loop._max_batches = list(map(len, loaders))
        yield loop.trainer.world_size
