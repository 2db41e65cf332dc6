"""Instructions sent to some sites, and what comes back. Whoever carries it calls `deliver` or `miss` for each site."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from sitefold.errors import BadUpdate, InputError, NotFinite, RunError
from sitefold.messages import BAD_INPUT, ERROR_TEXT, Instruction, Reply
from sitefold.runs.journal import Journal
from sitefold.version import __version__


@dataclass(frozen=True)
class Answer:
    reply: Any  # of the type that the instruction names
    tensors: Mapping[str, Tensor]
    size: int  # bytes, as sent


@dataclass
class Exchange:
    journal: Journal
    instructions: Mapping[str, Instruction]
    tensors: dict[str, dict[str, Tensor]]
    voters: set[str]  # the sites whose answers count towards `needed`
    needed: int
    check: Callable[[str, Answer], None] = lambda site, answer: None  # raises BadUpdate
    accepted: Callable[[str, Reply], None] = lambda site, reply: None
    answers: dict[str, Answer] = field(default_factory=dict)
    replies: dict[str, Any] = field(default_factory=dict)  # also those whose tensors were refused
    diverged: list[str] = field(default_factory=list)  # the sites whose tensors were not finite
    faults: dict[str, str] = field(default_factory=dict)
    downloads: dict[str, int] = field(default_factory=dict)  # bytes
    expects: int = 0  # bytes from each site, where that is more than it is sent
    started: float = field(default_factory=time.monotonic)

    @property
    def round(self) -> int:
        return next(iter(self.instructions.values())).round

    @property
    def pending(self) -> list[str]:
        return [site for site in self.instructions if site not in self.answers and site not in self.faults]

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
        try:
            reply = Reply.model_validate(fields)
            if reply.error:
                versions = f" ({reply.version}; the server has {__version__})"
                return self.miss(site, ERROR_TEXT[reply.error] + versions * (reply.error == "version"))
            if reply.round != self.round:
                raise BadUpdate(f"it is for round {reply.round}, not {self.round}")
            answer = Answer(self.instructions[site].reply.model_validate(fields), tensors, size)
            self.replies[site] = answer.reply
            self.check(site, answer)
        except ValidationError as error:
            problem = error.errors()[0]
            return self.miss(site, f"its reply was refused: {'.'.join(map(str, problem['loc']))}: {problem['msg']}")
        except BadUpdate as error:
            if isinstance(error, NotFinite):
                self.diverged.append(site)
                if not answer.reply.is_finite:
                    return self.miss(site, "the loss of the model that it received was already not finite")
            return self.miss(site, f"its update was refused: {error}")
        self.answers[site] = answer
        return self.accepted(site, answer.reply)

    def miss(self, site: str, cause: str) -> None:
        if site in self.pending:
            self.faults[site] = cause
            self.journal.emit("fault", site=site, round=self.round, cause=cause)

    def refuse(self, site: str, cause: str) -> None:
        """An answer that was accepted, and does not hold up beside the others."""
        del self.answers[site]
        self.miss(site, cause)

    def in_order(self) -> list[tuple[str, Answer]]:
        """The answers in the sites' fixed order, so that no sum depends on who was quickest."""
        return [(site, self.answers[site]) for site in self.instructions if site in self.answers]

    def require_quorum(self, what: str) -> None:
        if self.quorate:
            return
        faults = {site: self.faults[site] for site in self.instructions if site in self.faults}
        lines = [f"{what} needs {self.needed} good site{'s' * (self.needed > 1)} (federation.min_sites), but:"]
        lines += [f"  {site}: {cause}" for site, cause in faults.items()]
        only_input = set(faults.values()) <= {ERROR_TEXT[kind] for kind in BAD_INPUT}
        raise (InputError if only_input else RunError)("\n".join(lines))

    def release(self) -> None:
        """Let go of the tensors, whoever still holds this exchange."""
        self.tensors = {}
        self.answers = {site: Answer(answer.reply, {}, answer.size) for site, answer in self.answers.items()}
