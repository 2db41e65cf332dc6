"""What every kind of round has at a site, on every rank. Only rank 0 has a link to the server."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sitefold.evaluate import Evaluation
from sitefold.messages import Instruction, Reply, Setup
from sitefold.metrics.score import Score
from sitefold.ranks import Ranks
from sitefold.settings.defaults import with_defaults
from sitefold.site.learner import Learner
from sitefold.site.links import Link
from sitefold.site.model import SiteModel
from sitefold.site.spec import SiteSpec
from sitefold.site.state import SiteState
from sitefold.site.terms import Terms
from sitefold.tensors import Weights


class Site:
    def __init__(self, spec: SiteSpec, ranks: Ranks, link: Link | None, learner: Learner) -> None:
        self.spec, self.settings, self.ranks, self.link, self.learner = spec, spec.settings, ranks, link, learner
        self.state = SiteState(spec.folder, ranks)
        is_wary = self.settings.privacy or self.settings.federation.secure_aggregation
        self.terms = Terms(spec.site) if is_wary else None
        self._model: SiteModel | None = None
        self.has_loaded = False
        self.start_clock()

    def start_clock(self) -> None:
        self.seconds: dict[str, float] = {}
        self._began = time.monotonic()

    def model(self, instruction: Instruction) -> SiteModel:
        if not self._model:
            self.settings = with_defaults(self.settings, instruction.labels.defaults if instruction.labels else {})
            self._model = SiteModel(self.learner.prepare(instruction), self.ranks, self.state, self.settings)
        return self._model

    def load(self, instruction: Instruction, tensors: Weights) -> SiteModel:
        model, self.has_loaded = self.model(instruction), True
        with self._timed("load"):
            model.load(tensors, instruction)
        return model

    def score_received(self, instruction: Instruction, confusion: bool = False) -> tuple[Evaluation, Score]:
        """On the test data, and on the validation data if the run chooses its best model."""
        assert self._model
        with self._model.as_saved(), self._timed("evaluate"):
            validation = self.learner.validate() if self.settings.validates(instruction.first_format) else Score()
            return self.learner.evaluate(confusion), validation

    def evaluate(self, confusion: bool = False) -> Evaluation:
        with self._timed("evaluate"):
            return self.learner.evaluate(confusion)

    def facts(self, details: bool) -> dict[str, Any]:
        """The learner's, less what the site's own file set and does not share."""
        facts, hidden = self.learner.facts(details), set() if self.spec.share.setup else set(self.spec.private_keys)
        if hidden & {"engine", "ranks", "nodes"}:
            hidden |= {"optimizer_elements"} | ({"ranks"} if "nodes" in hidden else set())
        if hidden & {"precision", "device"}:
            hidden |= {"precision", "precision_asked"}
        return facts | {"setup": Setup(**{name: fact for name, fact in facts["setup"].items() if name not in hidden})}

    def reply(self, reply: Reply, tensors: Weights | None = None) -> None:
        seconds = self.seconds | {"total": time.monotonic() - self._began}
        reply.seconds = {name: round(value, 3) for name, value in seconds.items()}
        if self.link:
            scores = {name: value for name, value in reply if isinstance(value, Score)}
            sent = {name: self._as_sent(score, name != "local") for name, score in scores.items()}
            self.link.send(reply.model_copy(update=sent), tensors or {})

    def _as_sent(self, score: Score, is_global: bool) -> Score:
        score = score if is_global else score.slim()
        return score if self.spec.share.class_counts else score.without_class_counts()

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.monotonic() - started
