"""Hugging Face's Trainer, cut into rounds by its steps.

Callbacks do what they can. They cannot skip the batches that a restarted script has behind it, and come before a
step's own logging and evaluation; so two private methods are wrapped. tests/test_script_trainers.py holds them.
"""

import inspect
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, __version__

from sitefold.errors import InputError
from sitefold.scripts.trainers import Options, Stateful, Stretches, check_ranks, count_samples

_EPOCH_ARGUMENTS = {"epoch", "num_update_steps_per_epoch", "epochs_trained", "steps_trained_in_current_epoch"}
_KEPT = (
    "global_step",
    "epoch",
    "log_history",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
)
_NOT_SCORES = ("runtime", "per_second", "preparation_time", "epoch", "tokens_seen")


def attach(trainer: Any, options: Options) -> None:
    run_epoch = getattr(trainer, "_run_epoch", None)
    if not run_epoch or not inspect.signature(run_epoch).parameters.keys() >= _EPOCH_ARGUMENTS:
        raise InputError(
            f"Sitefold cannot federate the Trainer of transformers {__version__}. Install transformers 5.27."
        )
    if trainer.is_fsdp_enabled:
        raise InputError("Sitefold federates a Trainer under DDP or DeepSpeed, and not under FSDP. Use ZeRO stage 3.")
    if trainer.args.load_best_model_at_end:
        raise InputError(
            "load_best_model_at_end would load one site's own checkpoint. Turn it off: the run keeps the best global "
            "model, by federation.best_by."
        )
    check_ranks(trainer.args.world_size, 'on a CPU give the Trainer use_cpu=True and ddp_backend="gloo"')
    trainer.add_callback(_Federating(trainer, options))


class _Federating(TrainerCallback):
    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self._samples = count_samples(options, trainer.train_dataset)
        self._inner_epoch: Callable[..., None] = trainer._run_epoch
        self._inner_logging: Callable[..., None] = trainer._maybe_log_save_evaluate
        trainer._run_epoch, trainer._maybe_log_save_evaluate = self._run_epoch, self._after_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        if state.global_step:
            raise InputError("Sitefold resumes the Trainer itself. Call train() without resume_from_checkpoint.")
        kept = {"trainer": Stateful(self._position, self._go_to), "scheduler": trainer.lr_scheduler}
        kept |= {"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}
        score = None if trainer.eval_dataset is None else self._score
        self._stretches = Stretches(
            trainer.model_wrapped, [trainer.optimizer], self._options, score, kept, state.max_steps, "step(s)"
        )
        self._stretches.begin()
        self._first_step = state.global_step
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step  # for its means of the loss

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._stretches.seed_once()

    def _run_epoch(self, **arguments: Any) -> None:
        trainer, self._steps_an_epoch = self._trainer, arguments["num_update_steps_per_epoch"]
        epoch, behind = divmod(self._first_step, self._steps_an_epoch)
        if arguments["epoch"] == epoch and behind:
            skipped = behind * trainer.args.gradient_accumulation_steps
            # It skips batches only for a checkpoint, in which it then looks for nothing but its generators' state.
            arguments |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": skipped}
            arguments["resume_from_checkpoint"] = "sitefold's own state"
        if self._first_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
        elif arguments["epoch"] < epoch:
            return
        elif not self._stretches.over:
            self._inner_epoch(**arguments)
        self._turn(stopping=trainer.control.should_training_stop)

    def _after_step(self, *arguments: Any, **named: Any) -> None:
        self._inner_logging(*arguments, **named)
        state, control = self._trainer.state, self._trainer.control
        if state.global_step % self._steps_an_epoch and not control.should_training_stop:  # else after the epoch's end
            self._turn(stopping=False)

    def _turn(self, stopping: bool) -> None:
        self._stretches.turn(self._trainer.state.global_step, self._samples, stopping)
        self._trainer.control.should_training_stop |= self._stretches.over

    def _position(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self._trainer.state).items() if name in _KEPT}

    def _go_to(self, position: dict[str, Any]) -> None:
        if position["global_step"] != self._trainer.state.global_step:
            vars(self._trainer.state).update(position)

    def _score(self, model: Any) -> dict[str, Any]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        callbacks = handler.callbacks
        handler.callbacks = [one for one in callbacks if not isinstance(one, EarlyStoppingCallback)]
        try:
            metrics = trainer.evaluate()
        finally:
            handler.callbacks = callbacks
        parts = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        if not all(hasattr(part, "__len__") for part in parts):
            raise InputError(
                "The Trainer's eval_dataset has no length. Give sitefold.federate an evaluate= of your own."
            )
        figures = {
            name.removeprefix("eval_"): value for name, value in metrics.items() if not name.endswith(_NOT_SCORES)
        }
        return figures | {"samples": sum(map(len, parts))}
