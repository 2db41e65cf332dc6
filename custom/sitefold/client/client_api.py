"""The site of a script that is written for NVFlare's Client API: it hands out state dicts, and takes others back.

Sitefold never sees such a script's model. So rank 0 alone is the site, and keeps a copy in which it loads and reads
the weights as for any other model. `flare/client_api.py` has the calls that the script makes.
"""

import json
import math
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sitefold.algorithms.base import load_algorithm
from sitefold.client.learner import TrainResult
from sitefold.client.link import Link
from sitefold.client.model import load_checkpoint_if_here
from sitefold.client.scored_weights import WeightWatch
from sitefold.client.site import LocalRound, Site
from sitefold.config.declarations import refuse
from sitefold.config.schema import SIZED_BY_THE_DATA, Settings
from sitefold.data.loading import globals_restored, seed_globals
from sitefold.data.names import some_of
from sitefold.engines.base import WeightAccess
from sitefold.errors import InputError
from sitefold.files import write_json
from sitefold.metrics.score import MOST_SAMPLES, NOT_METRICS, Evaluation, Score
from sitefold.models.building import build_model
from sitefold.models.first_weights import read_checkpoint
from sitefold.models.script_weights import module_holding
from sitefold.plugins import is_own, load_object
from sitefold.protocol import messages
from sitefold.protocol.codes import NOTE_TEXT, Note
from sitefold.protocol.messages import ReceivedScores, RunInfo, ScoreReply, SiteFacts
from sitefold.protocol.summaries import AgreedSchema, Preprocessing
from sitefold.runs.checkpoints import load_tensors
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.spec import FINDINGS_FILE, SiteSpec, end_single_pass
from sitefold.seeds import derive_seed
from sitefold.tensors import as_state_dict, tensor_roles, to_weight

_NO_PROXIMAL_TERM = (
    "The strategy adds a proximal term as the optimizer steps, and Sitefold never sees the optimizer of a Client API "
    'script. Add the term to the script\'s loss, and use strategy = "fedavg"'
)


class _Copy(WeightAccess):
    def correct_gradients(self, mu: float, control: Mapping[str, Tensor] | None, exempt: Collection[str] = ()) -> None:
        refuse({_NO_PROXIMAL_TERM: mu})


class _Learner:
    """Holds the copy of the model. It scores nothing: the script's metrics come with its answer."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.module = settings, _named_model(settings)
        self.last_facts = SiteFacts()

    def start(self, run: RunInfo, preprocessing: Preprocessing) -> None:
        settings, strategy = self.settings, self.settings.federation.strategy
        refusals = {
            'A Client API script gets its first weights from the job. Set model.name, as to "my_file:Net", or '
            "model.checkpoint": self.module is None and not settings.model.checkpoint,
            _NO_PROXIMAL_TERM: not is_own(strategy) and load_algorithm(strategy).has_proximal_term,
            "model.best_by and federation.patience need validation data apart from the test data, and a Client API "
            "script gives one set of metrics. Remove them, or use sitefold.Session": settings.validates(),
            "train.keep_optimizer cannot reach the optimizer of a Client API script. Remove it": (
                settings.train.keep_optimizer
            ),
            "A Client API script cannot be told that train.seconds are over. Remove that, or use sitefold.Session "
            "and this.over": settings.train.seconds,
        }
        refuse(refusals)

    def summarize(self, run: RunInfo) -> None:
        """The server needs to know nothing of a script's data."""

    def prepare(self, run: RunInfo, schema: AgreedSchema | None) -> WeightAccess:
        assert self.module is not None
        return _Copy(self.module, Ranks())

    def facts(self, details: bool) -> SiteFacts:
        return self.last_facts

    def evaluate(self, confusion: bool) -> Evaluation:
        return Evaluation(Score())

    def validate(self) -> Score:
        return Score()


def _named_model(settings: Settings) -> nn.Module | None:
    """The module that `model.name` names. None if the job sets none: `model.checkpoint` then says what it holds."""
    model = settings.model
    if "name" not in model.model_fields_set:
        return None
    outputs = model.outputs or len(settings.data.classes or ())
    if model.is_users_own:
        build = load_object(model.name, "model.name")
        if all(one.default is not one.empty or "VAR" in one.kind.name for one in signature(build).parameters.values()):
            with globals_restored():
                seed_globals(derive_seed(settings.seed, "model"))
                module = build()
            if isinstance(module, Mapping):
                return module_holding({key: torch.as_tensor(value).float() for key, value in module.items()})
            if not isinstance(module, nn.Module):
                raise InputError(f"{model.name} returned a {type(module).__name__}: no module, nor a dict of arrays.")
            return module.cpu()
    if not outputs or model.name in SIZED_BY_THE_DATA:
        raise InputError(
            f"{model.name} is sized by the data, which only the script reads. Name a function or class that needs no "
            "argument, or set model.outputs for one that takes just the number of outputs."
        )
    return build_model(model, outputs, settings.seed, initial=False)


class ClientApiSite:
    """Gives a script one task at a time: weights to train, or to score. With no `link` there is a single task."""

    def __init__(self, spec: SiteSpec, link: Link | None) -> None:
        if spec.settings.federation.overlap:
            raise InputError(
                "A Client API script scores the weights that it trains from, and with federation.overlap those are "
                "not the global model's. Remove that, or write the loop with a sitefold.Session."
            )
        self.spec, self._learner = spec, _Learner(spec.settings)
        self._site = Site(spec, Ranks(), link, self._learner)
        self._instructions = self._site.instructions()
        self._weight_file = spec.folder / "last_weight.json"
        self._local: LocalRound | None = None
        self.round, self.trains = 1, spec.role != "scoring"
        self.scores_first = False  # known of NVFlare's own decorators and Lightning callback
        self._scores_trained: bool | None = None  # in a task to train; None until one has come back with metrics
        self._watch: WeightWatch | None = None

    def next_task(self) -> dict[str, Any] | None:
        """Answer the server until it needs the script. Returns the task's state dict, or None when the run is over."""
        if not self._site.link:
            return self._single_task()
        for instruction, tensors in self._instructions:
            if self._learner.module is None and isinstance(instruction, messages.ModelInstruction):
                forms = sorted(instruction.model.forms.items())
                blank = {key: torch.zeros(shape, dtype=getattr(torch, dtype)) for key, (shape, dtype) in forms}
                self._learner.module = module_holding(blank)
            if self._learner.module is None and isinstance(instruction, messages.FirstWeights):
                self._site.reply(messages.WeightsReply(round=instruction.round, layout=None))
            elif isinstance(instruction, messages.Train):
                self.round, self.trains = instruction.round, True
                self._local = LocalRound(self._site, instruction, tensors)
                return self._state_dict(self._local.model.access)
            elif isinstance(instruction, messages.Evaluate) and instruction.is_scored:
                self.round, self.trains = instruction.round, False
                return self._state_dict(self._site.load(instruction, tensors).access)
            else:
                self._site.answer(instruction, tensors)
        return None

    def _single_task(self) -> dict[str, Any]:
        """The saved model for `sitefold evaluate`, or the first weights for `sitefold check`."""
        learner, model, saved = self._learner, self.spec.settings.model, self.spec.model_file
        run = RunInfo(id=self.spec.role, site_index=self.spec.site_index, site_count=self.spec.site_count)
        if saved:
            learner.module = module_holding(load_tensors(saved)[0])
            return self._state_dict(learner.prepare(run, None))
        learner.start(run, Preprocessing())
        if learner.module is None:
            learner.module = module_holding(read_checkpoint(Path(str(model.checkpoint))))
        access = learner.prepare(run, None)
        load_checkpoint_if_here(access, self.spec.settings)
        return self._state_dict(access)

    def _state_dict(self, access: WeightAccess) -> dict[str, Any]:
        self._access, layout = access, tensor_roles(access.model)
        return access.model.state_dict() | as_state_dict(layout, access.read(layout.shared + layout.frozen))

    def watch(self, received: Mapping[str, Any]) -> bool:
        """Begin to watch which weights the script scores in this task, unless that is known. Watching costs time."""
        if self.scores_first or (self.trains and self._scores_trained is not None):
            return False
        is_alone = os.environ.get("WORLD_SIZE", "1") == "1"  # other ranks would train on, and may share the scoring
        tensors = {key: value for key, value in received.items() if isinstance(value, Tensor)}
        self._watch = WeightWatch(tensors, freeze=is_alone and not self.trains)
        return True

    def _is_of_trained_weights(self, sent: Mapping[str, Tensor], has_metrics: bool) -> bool:
        watch, self._watch = self._watch, None
        if not watch:
            return bool(self._scores_trained)
        found = not self.scores_first and watch.saw(sent)
        if self.trains and has_metrics:
            self._scores_trained = found
        return found

    def answer(
        self, params: Any, is_difference: bool, weight: Any, metrics: Mapping[str, Any], notes: Collection[Note] = ()
    ) -> None:
        """End the task. `metrics` count only if they are of the weights received. A task to score keeps no params."""
        if self._watch:
            self._watch.close()
        notes, has_steps = [*notes, "client_api"], weight is not None
        sent = self._checked(params, is_difference) if self.trains or params else {}
        if self._is_of_trained_weights(sent, bool(metrics)) and metrics:
            metrics = {}
            notes.append("scored_after_training")
        if self.trains:
            self._access.load({key: to_weight(tensor) for key, tensor in sent.items()})
            if weight is None and self.spec.settings.federation.weighting != "equal":
                notes.append("no_steps")
            weight = _count(1 if weight is None else weight, "NUM_STEPS_CURRENT_ROUND, its weight in the mean")
            write_json(self._weight_file, weight)
        elif self._weight_file.exists():
            weight = json.loads(self._weight_file.read_text("utf-8"))
        score = _score(metrics, weight or 1)
        if score.samples and "samples" not in metrics:
            notes.append("steps_as_samples")
        if 0 < score.samples < self.spec.fewest_patients:
            notes.append("unscored")
        test_samples = score.samples if "samples" in metrics and "unscored" not in notes else None
        self._learner.last_facts = SiteFacts(test_samples=test_samples, notes=tuple(notes))
        scores = ReceivedScores(received=score)
        if not self._site.link:
            self._report(score, notes)
        elif local := self._local:
            steps = weight if has_steps else None
            reply, self._local = local.finish(TrainResult(weight, could_learn=True, steps=steps)), None
            reply.scores = scores if local.federated and local.instruction.is_scored else ReceivedScores()
            local.store_and_reply(None)
        else:
            self._site.reply(ScoreReply(round=self.round, scores=scores, facts=self._site.facts(details=False)))

    def _checked(self, params: Any, is_difference: bool) -> dict[str, Tensor]:
        """The full weights that the script sent, if they fit the model."""
        if not isinstance(params, Mapping):
            raise InputError("flare.send() has no params for a task to train. Give FLModel(params=model.state_dict()).")
        layout, own = tensor_roles(self._access.model), self._access.model.state_dict()
        given = {layout.aliases.get(key, key): value for key, value in params.items() if key not in layout.extra_state}
        tensors = {key: torch.as_tensor(value).detach().cpu() for key, value in given.items() if key in own}
        problems = {
            "they lack ": [key for key in layout.shared if key not in given],
            "the model has no ": [str(key) for key in given if key not in own],
            "": [
                f"{key} is {list(tensor.shape)}, not {list(own[key].shape)}"
                for key, tensor in tensors.items()
                if tensor.shape != own[key].shape
            ],
        }
        if causes := [title + some_of(keys, 3) for title, keys in problems.items() if keys]:
            raise InputError(
                f"The params of flare.send() do not fit the job's model: {'; '.join(causes)}. Send the keys and shapes "
                "that flare.receive() gave: under DDP, those of model.module."
            )
        return {key: own[key] + tensor if is_difference else tensor for key, tensor in tensors.items()}

    def _report(self, score: Score, notes: Collection[Note]) -> None:
        layout, shapes = tensor_roles(self._access.model), self._access.shapes()
        sizes = {"trainable": layout.parameters, "frozen": layout.frozen}
        counts = {name: sum(shapes[key].numel() for key in keys) for name, keys in sizes.items()}
        texts = [NOTE_TEXT[note] for note in notes]
        write_json(self.spec.folder / FINDINGS_FILE, {"score": score.model_dump_json(), "notes": texts, **counts})
        end_single_pass(self.spec)


def _count(value: Any, what: str) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if 0 < value <= MOST_SAMPLES and value == int(value):
            return int(value)
    raise InputError(f"flare.send() must give {what}, as a whole number from 1. It gave {value!r}.")


def _score(metrics: Mapping[str, Any], weight: Any) -> Score:
    """The numbers among a script's metrics. They count as `samples` among them says, or else by the script's weight."""
    figures: dict[str, float] = {}
    for name in metrics.keys() - set(NOT_METRICS):
        with suppress(TypeError, ValueError, RuntimeError):  # NVFlare too leaves out what it cannot average
            figures[str(name)] = float(metrics[name])
    if not figures or metrics.get("samples") == 0:
        return Score()
    score = Score(samples=_count(metrics.get("samples", weight), "the `samples` of its metrics"))
    for name, value in sorted(figures.items()):
        (score.site_figures if math.isfinite(value) else score.sums)[name] = value  # the server warns of such a sum
    return score
