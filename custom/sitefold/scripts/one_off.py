"""A script's ranks with no server: `sitefold check` runs it to its first step, and `evaluate` scores a saved model."""

import os
import sys
from typing import NoReturn

from torch.optim.optimizer import register_optimizer_step_post_hook

from sitefold.errors import InputError
from sitefold.files import write_json
from sitefold.messages import NOTE_TEXT, Instruction
from sitefold.metrics.catalog import Criterion
from sitefold.metrics.score import Score
from sitefold.ranks import Ranks
from sitefold.runs.checkpoints import load_tensors
from sitefold.scripts.kept_state import KeptState
from sitefold.scripts.learner import ScriptModel
from sitefold.site.model import check_base, hash_of_base
from sitefold.site.spec import FINDINGS_FILE, SiteSpec
from sitefold.tensors import Layout, to_weight

ROLES = ("checking", "scoring")


def begin(spec: SiteSpec, learner: ScriptModel, kept: KeptState | None) -> None:
    """What a run does before its first step. It returns only if that step is to be tried."""
    instruction = Instruction(kind=spec.role, run=spec.role, site_index=spec.site_index, site_count=spec.site_count)
    instruction.first_format = spec.first_format
    learner.greet(instruction)
    learner.prepare(instruction)
    layout, shapes = Layout.of(learner.model), learner.access.shapes()
    if spec.model_file:
        _load(spec, learner, layout)
    score = learner.evaluate(confusion=True).score
    sizes = {"trainable": layout.parameters, "frozen": layout.frozen + layout.pinned}
    notes = [NOTE_TEXT[note] for note in learner.facts(details=False)["notes"]] + _on_scoring(learner, score)
    if not learner.seeded:
        notes.append("Each round's random numbers will come from a secret of the site's, so a run will not repeat.")
    if learner.ranks.first:
        counts = {name: sum(shapes[key].numel() for key in keys) for name, keys in sizes.items()}
        write_json(spec.folder / FINDINGS_FILE, {"score": score.model_dump_json(), "notes": notes, **counts})
    if spec.role == "scoring":
        end(spec, learner.ranks)
    if kept:
        kept.restore(kept.first)
    stepping = set(map(id, learner.access.optimizers.inner))

    def after_step(optimizer: object, *_: object) -> None:
        stepping.discard(id(optimizer))
        if not stepping:
            end(spec, learner.ranks)

    register_optimizer_step_post_hook(after_step)


def end(spec: SiteSpec, ranks: Ranks) -> NoReturn:
    """At once: the script's last lines would save or publish a model that nobody has trained."""
    ranks.gather(None)
    (spec.folder / FINDINGS_FILE).with_suffix(".done").touch()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(0)


def _load(spec: SiteSpec, learner: ScriptModel, layout: Layout) -> None:
    assert spec.model_file
    stored, notes = load_tensors(spec.model_file) if learner.ranks.first else ({}, {})
    check_base(learner.ranks.broadcast(notes.get("base_hash")), lambda: hash_of_base(learner.access, layout))
    keys = layout.shared + layout.frozen
    if learner.ranks.first and (other := sorted(stored.keys() ^ {*keys, *(stored.keys() & layout.aliases.keys())})):
        raise InputError(
            f"The script's model and {spec.model_file} differ at {other[0]}. Build the one that was trained."
        )
    learner.access.load(learner.ranks.stream({key: to_weight(stored[key]) for key in keys if stored}))


def _on_scoring(learner: ScriptModel, score: Score) -> list[str]:
    notes = ["The script gives no score. Give its Session test_data, or evaluate=."] * (not score.samples)
    figures, best_by = learner.validate().figures() or {}, learner.settings.model.best_by
    if figures and (name := Criterion.of(best_by, None).name) not in figures and (best_by or "loss" not in figures):
        known = ", ".join(name for name in figures if name != "samples")
        notes.append(
            f'Its validation= gives {known}, and not {name}. To choose by one, set model.best_by = "max:NAME".'
        )
    return notes
