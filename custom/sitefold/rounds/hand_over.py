"""`model.local`: tensors that stay at each site. At the end each site saves its own last and best model.

The server knows only their names, and which round's go with which global model.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from sitefold.data.names import counted, some_of
from sitefold.messages import Instruction, OwnTensors, Reply
from sitefold.runs.site_model import save_site_model
from sitefold.runs.tensor_files import load_tensors
from sitefold.server.exchange import Exchange
from sitefold.server.federation import Federation
from sitefold.server.model import GlobalModel
from sitefold.server.run import Run
from sitefold.tensors import Weights, to_weight

if TYPE_CHECKING:
    from sitefold.site.site import Site


class HandOver(Instruction):
    kind: str = "hand_over"
    flare_task = "hand_over"
    files: list[Literal["model.safetensors", "best.safetensors"]]
    model_round: int

    def answer(self, site: "Site", tensors: Weights) -> None:
        model, spec = site.load(self, tensors), site.spec
        if site.ranks.first:
            whole = GlobalModel.of(model.layout, model.whole(self.own)).state_dict(with_own=True)
            files = [spec.folder / name for name in self.files]
            save_site_model(files, whole, self.model_round, spec.site, spec.settings, spec.app, self)
        site.reply(Reply(round=self.round))


def announce(run: Run, own: list[str]) -> None:
    """At the start of a run that has such tensors."""
    for record in run.progress.sites.values():
        record.model = "own"
    run.tell(
        f"Each site keeps {counted(len(own), 'tensor')} to itself: {some_of(own)}. "
        "Every score is that of a site's own model, on its own test data."
    )
    if (best := run.best()) and best["round"] > run.progress.round:  # its checkpoint is lost: that round is done anew
        run.folder.best.unlink()


def note_best(run: Run) -> None:
    """Call when a round's model has been scored, before the next round counts."""
    if run.settings.model.local and (best := run.best()) and best["round"] == run.progress.round:
        run.progress.joined_at_best = {site: record.last_joined for site, record in run.progress.sites.items()}


def own_models(federation: Federation) -> Iterator[Exchange]:
    run, model, folder = federation.run, federation.model, federation.run.folder
    note_best(run)
    last, best = run.progress.round, (run.best() or {}).get("round")
    run.journal.emit("phase", text="each site saves its own model")
    joined = {site: record.last_joined for site, record in run.progress.sites.items()}
    yield from _hand_over(federation, model, last, joined, [folder.model.name] + [folder.best.name] * (best == last))
    if best is not None and best != last:
        stored = load_tensors(folder.best)[0]
        model = replace(model, weights={key: to_weight(stored[key]) for key in model.weights})
        yield from _hand_over(federation, model, best, run.progress.joined_at_best, [folder.best.name])


def _hand_over(
    federation: Federation, model: GlobalModel, number: int, joined: dict[str, int], files: list[str]
) -> Iterator[Exchange]:
    run, fields = federation.run, {"round": federation.run.progress.round, "model_round": number, "files": files}
    instructions = {
        site: federation.instruct(site, HandOver, model, own=OwnTensors(round=joined[site]), **fields)
        for site in federation.sites
    }
    exchange = federation.exchange(instructions, model)
    yield exchange
    exchange.require_quorum("Saving the sites' own models")
    for site in exchange.answers:
        run.progress.sites[site].saved += files
    for site, cause in exchange.faults.items():
        run.warn(f"{site} has not saved its own {' and '.join(files)}: {cause}. --resume asks it again.")
