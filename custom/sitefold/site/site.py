"""What every kind of round has at a site, on every rank. Only rank 0 has a link to the server."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sitefold.errors import Foul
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
from sitefold.tensors import Weights


class Site:
    def __init__(self, spec: SiteSpec, ranks: Ranks, link: Link | None, learner: Learner) -> None:
        self.spec, self.settings, self.ranks, self.link, self.learner = spec, spec.settings, ranks, link, learner
        self.state = SiteState(spec.folder, ranks)
        self._terms: dict[str, object] = {}
        self._model: SiteModel | None = None
        self.has_loaded = False
        self.start_clock()

    def start_clock(self) -> None:
        self.seconds: dict[str, float] = {}
        self._began = time.monotonic()

    def check_terms(self, instruction: Instruction) -> None:
        """With privacy or a secure sum, instructions must go on saying what the site was set up with.

        Else a server could set one site up apart from its peers, and later have it sign what they were all told.
        """
        if not self.settings.privacy and not self.settings.federation.secure_aggregation:
            return
        sites, place, labels = instruction.sites, instruction.site_index, instruction.labels
        if len(sites) != instruction.site_count or place < 0 or sites[place : place + 1] != [self.spec.site]:
            raise Foul("The place that the server gives this site does not fit its list of the sites.")
        told: dict[str, object] = {"sites": sites, "run": instruction.lineage}
        if labels or instruction.flare_task not in ("secure_sum", "base_files"):
            told["preprocessing"] = (labels or instruction).preprocessing
        if labels:
            told["classes and features"] = labels
        for name, value in told.items():
            if self._terms.setdefault(name, value) != value:
                raise Foul(f"The server has changed the {name} since this site was set up.")

    def model(self, instruction: Instruction) -> SiteModel:
        if not self._model:
            self.settings = with_defaults(self.settings, instruction.labels.defaults if instruction.labels else {})
            self._model = SiteModel(self.learner.prepare(instruction), self.ranks, self.state, self.settings)
        return self._model

    def load(self, instruction: Instruction, tensors: Weights) -> SiteModel:
        model, self.has_loaded = self.model(instruction), True
        with self.timed("load"):
            model.load(tensors, instruction)
        return model

    def score_received(self, instruction: Instruction, confusion: bool = False) -> tuple[Evaluation, Score]:
        """On the test data, and on the validation data if the run chooses its best model."""
        assert self._model
        with self._model.as_saved(), self.timed("evaluate"):
            validation = self.learner.validate() if self.settings.validates(instruction.first_format) else Score()
            return self.learner.evaluate(confusion), validation

    def facts(self, details: bool) -> dict[str, Any]:
        """The learner's, less what the site's own file set and does not share."""
        facts, hidden = self.learner.facts(details), set() if self.spec.share.setup else set(self.spec.private_keys)
        if hidden & {"engine", "ranks", "nodes"}:
            hidden |= {"optimizer_elements"} | ({"ranks"} if "nodes" in hidden else set())
        if hidden & {"precision", "device"}:
            hidden |= {"precision", "precision_asked"}
        return facts | {"setup": Setup(**{name: fact for name, fact in facts["setup"].items() if name not in hidden})}

    def reply(self, reply: Reply, tensors: Weights | None = None) -> None:
        """Send it, with no more of its scores than the site shares and the server can use."""
        seconds = self.seconds | {"total": time.monotonic() - self._began}
        reply.seconds = {name: round(value, 3) for name, value in seconds.items()}
        if self.link:
            for name, score in (reply := reply.model_copy()):
                if isinstance(score, Score):
                    score = score.slim() if name == "local" else score
                    setattr(reply, name, score if self.spec.share.class_counts else score.without_class_counts())
            self.link.send(reply, tensors or {})

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.monotonic() - started
