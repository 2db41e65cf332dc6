"""One task sent to some sites, and what comes back. Whoever carries it calls `deliver` or `miss` for each site."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from sitefold.errors import BadUpdate, InputError, RunError
from sitefold.messages import ERROR_TEXT, EXTRA, Instruction, Reply
from sitefold.runs.journal import Journal
from sitefold.strategies.lazy import LazyTensors
from sitefold.version import __version__


def select(tensors: Mapping[str, Tensor], extras: bool) -> LazyTensors:
    """The weights, or the extras, among a reply's tensors, without reading any."""
    names = {key.removeprefix(EXTRA): key for key in tensors if key.startswith(EXTRA) == extras}
    return LazyTensors(names, lambda key: tensors[names[key]])


@dataclass(frozen=True)
class Answer:
    reply: Reply
    tensors: Mapping[str, Tensor]
    size: int  # bytes, as sent


@dataclass
class Exchange:
    journal: Journal
    tasks: dict[str, Instruction]
    tensors: dict[str, Mapping[str, Tensor]]
    voters: set[str]  # the sites whose answers count towards `needed`
    needed: int
    check: Callable[[str, Answer], None] = lambda site, answer: None  # raises BadUpdate
    answers: dict[str, Answer] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    downloads: dict[str, int] = field(default_factory=dict)  # bytes
    started: float = field(default_factory=time.monotonic)

    @property
    def round(self) -> int:
        return next(iter(self.tasks.values())).round

    @property
    def pending(self) -> list[str]:
        return [site for site in self.tasks if site not in self.answers and site not in self.faults]

    @property
    def quorate(self) -> bool:
        return len(self.voters & self.answers.keys()) >= self.needed

    @property
    def spare(self) -> int:
        """How many more voters may fail; below 0, waiting is pointless."""
        return len(self.voters - self.faults.keys()) - self.needed

    def deliver(self, site: str, fields: Any, tensors: Mapping[str, Tensor], size: int = 0) -> None:
        """Accept the reply whole, or not at all."""
        if site not in self.pending:
            return None
        task = self.tasks[site]
        try:
            answer = Answer(Reply.model_validate(fields), tensors, size)
            if answer.reply.error:
                versions = f" ({answer.reply.version}; the server has {__version__})"
                return self.miss(site, ERROR_TEXT[answer.reply.error] + versions * (answer.reply.error == "version"))
            if answer.reply.round != task.round:
                raise BadUpdate(f"it is for round {answer.reply.round}, not {task.round}")
            if task.kind == "train" and not 0 < answer.reply.samples < 2**53:
                raise BadUpdate(f"its weight, {answer.reply.samples} samples, is not a positive count")
            self.check(site, answer)
        except ValidationError as error:
            problem = error.errors()[0]
            return self.miss(site, f"its reply was refused: {'.'.join(map(str, problem['loc']))}: {problem['msg']}")
        except BadUpdate as error:
            return self.miss(site, f"its update was refused: {error}")
        self.answers[site] = answer
        if task.kind == "train" and not task.alone:
            seconds = answer.reply.seconds.get("train", 0.0)
            self.journal.emit(
                "update", site=site, round=task.round, score=answer.reply.local.figures(), seconds=seconds
            )
        return None

    def miss(self, site: str, cause: str) -> None:
        if site in self.pending:
            self.faults[site] = cause
            self.journal.emit("fault", site=site, round=self.round, cause=cause)

    def in_order(self) -> list[tuple[str, Answer]]:
        """The answers in the sites' fixed order, so that no sum depends on who was quickest."""
        return [(site, self.answers[site]) for site in self.tasks if site in self.answers]

    def require_quorum(self, what: str) -> None:
        if self.quorate:
            return
        faults = {site: self.faults[site] for site in self.tasks if site in self.faults}
        lines = [f"{what} needs {self.needed} good site{'s' * (self.needed > 1)} (federation.min_sites), but:"]
        lines += [f"  {site}: {cause}" for site, cause in faults.items()]
        only_input = set(faults.values()) == {ERROR_TEXT["input"]}
        raise (InputError if only_input else RunError)("\n".join(lines))

    def release(self) -> None:
        """Let go of the tensors, whoever still holds this exchange."""
        self.tensors = {}
        self.answers = {site: Answer(answer.reply, {}, answer.size) for site, answer in self.answers.items()}
