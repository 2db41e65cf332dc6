"""How the server addresses the sites: exchanges of instructions and replies, whatever carries them."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError
from torch import Tensor

from sitefold.config.privacy import threshold
from sitefold.config.schema import Settings
from sitefold.errors import BadUpdate, InputError, NotFinite, RunError
from sitefold.protocol.messages import BAD_INPUT, ERROR_TEXT, Instruction, OwnTensors, Reply
from sitefold.runs.journal import Journal
from sitefold.server.model import Broadcast, GlobalModel
from sitefold.server.run import Run
from sitefold.tensors import Weights
from sitefold.version import __version__

Phase = TypeVar("Phase", bound=Instruction)


@dataclass(frozen=True)
class Answer:
    reply: Any  # of the type that the instruction names
    tensors: Mapping[str, Tensor]
    size: int  # bytes, as sent


@dataclass
class Exchange:
    """Instructions to some sites, and what comes back. Whoever carries it calls `deliver` or `miss` for each site."""

    journal: Journal
    instructions: Mapping[str, Instruction]
    tensors: dict[str, dict[str, Tensor]]
    quorum_sites: set[str]  # the sites whose answers count towards `needed`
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
        return len(self.quorum_sites & self.answers.keys()) >= self.needed

    @property
    def spare(self) -> int:
        """How many more quorum_sites may fail; below 0, waiting is pointless."""
        return len(self.quorum_sites - self.faults.keys()) - self.needed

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


class Federation:
    """What every kind of round has at the server: the run, the model, and a way to address the sites."""

    model: GlobalModel  # from the end of the first exchange on

    def __init__(self, run: Run) -> None:
        self.run = run
        self.have_base: set[str] = set()
        self.broadcast = Broadcast(self.settings.federation)

    @property
    def settings(self) -> Settings:
        return self.run.settings

    @property
    def sites(self) -> list[str]:
        return list(self.run.progress.sites)

    def instruct(self, site: str, phase: type[Phase], model: GlobalModel | None = None, **fields: Any) -> Phase:
        """One site's instruction. `model` is the one that goes with it."""
        progress, sites = self.run.progress, self.sites
        usual = {"run": self.run.id, "lineage": progress.lineage or self.run.id, "first_format": progress.first_format}
        place = {"sites": sites, "site_index": sites.index(site), "site_count": len(sites)}
        fields = {"labels": progress.labels, "base_hash": progress.base_hash} | usual | place | fields
        if model and model.layout.own:
            own = OwnTensors(round=progress.sites[site].last_joined, best=progress.joined_at_best.get(site, 0))
            fields.setdefault("own", own)
        unfrozen = model.layout.unfrozen if model else {}
        return phase.model_validate(fields | {"timeout": self.settings.federation.round_timeout, "unfrozen": unfrozen})

    def outgoing(self, model: GlobalModel, sites: Sequence[str]) -> dict[str, Weights]:
        """The model as it travels. The base goes only to the sites that lack it."""
        step = self.broadcast.step if model is self.model else {}
        whole = {} if step and self.have_base >= set(sites) else self.broadcast.whole(model)
        return {
            site: dict(step or whole) if site in self.have_base else whole | model.base | model.own for site in sites
        }

    def exchange(
        self,
        instructions: Mapping[str, Instruction],
        model: GlobalModel | None = None,
        quorum_sites: Sequence[str] = (),
    ) -> Exchange:
        """Only `quorum_sites` count towards the quorum, if any are named."""
        counted, federation = set(quorum_sites or instructions), self.settings.federation
        secure = threshold(federation, len(self.sites)) if federation.secure_aggregation else None
        needed = min(secure or federation.min_sites or federation.sites_per_round or len(counted), len(counted))
        tensors = self.outgoing(model, list(instructions)) if model else {site: {} for site in instructions}
        return Exchange(self.run.journal, instructions, tensors, counted, needed)

    def ask(
        self, sites: Sequence[str], phase: type[Instruction], model: GlobalModel | None = None, **fields: Any
    ) -> Exchange:
        """An exchange in which these sites are all told the same."""
        return self.exchange({site: self.instruct(site, phase, model, **fields) for site in sites}, model)
