"""`check`: a job's settings, devices and data, and what would leave a site."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sitefold.algorithms import extras_of
from sitefold.cli import print_table
from sitefold.cli.arguments import overrides
from sitefold.config.checks import threshold
from sitefold.config.declarations import kind_of
from sitefold.config.defaults import choose_defaults, with_defaults
from sitefold.config.job import Job, load_job, numbered_sites, open_job, read_private_file, site_of
from sitefold.config.reading import read_json_object
from sitefold.config.requirements import AllowedPaths, state_folder
from sitefold.config.schema import PrivateFile, Require, Settings
from sitefold.errors import InputError
from sitefold.flare.approvals import GUARD_FILE, Code
from sitefold.launch.starting import plan_sites
from sitefold.runs.job_copy import copy_job
from sitefold.runs.journal import describe_score
from sitefold.runtime.devices import Placement
from sitefold.runtime.spec import LEDGER_FILE

_MOST_CLASSES = 40


def check(arguments: Namespace) -> None:
    job = open_job(arguments.job, overrides(arguments))
    if not arguments.site_file:
        return _check(job, plan_sites(job, numbered_sites(job.settings.federation.sites)))
    private, kit = read_private_file(arguments.site_file), arguments.site_file.absolute().parent.resolve().parent
    with as_submitted(arguments.job, overrides(arguments), kit, private) as (submitted, code):
        if code.parts() and not (kit / "local").is_dir():
            raise InputError(
                f"This job has code of its own, and {arguments.site_file} is in no kit that could approve it. Give "
                "KIT/local/sitefold.toml; or, if you trust the code, leave --site-file out, which runs it."
            )
        code.require_approval(kit, kit.name or "the site")
        if (kit / GUARD_FILE).exists() or private.require.data_under is not None:
            job = submitted
            AllowedPaths(kit, job.app, private).check_site(job, kit.name)
        plans = plan_sites(job, [site_of(job, arguments.site_file)], private, whole_federation=False)
        return _check(job, plans, private, kit, code.parts())


@contextmanager
def as_submitted(
    reference: str, changes: Mapping[str, Any], kit: Path, private: PrivateFile
) -> Iterator[tuple[Job, Code]]:
    """A job as it would arrive at the site of this kit, and its code."""
    job = open_job(reference, changes, data_is_here=False)
    with tempfile.TemporaryDirectory(prefix="sitefold-") as scratch:
        copy_job(job, Path(scratch))
        app = Path(scratch, "app")
        code = Code.of(app, read_json_object(app.with_name("meta.json")))
        yield load_job(job.name, app, [*AllowedPaths(kit, app, private).roots, kit]), code


def _check(
    job: Job,
    plans: Mapping[str, tuple[Settings, Placement]],
    private: PrivateFile | None = None,
    kit: Path = Path(),
    code: Sequence[str] = (),
) -> None:
    federation = with_defaults(job.settings, choose_defaults(job.settings)).federation
    print(f"{job.name}: {federation.rounds} round(s) of {federation.strategy}")
    for site, (settings, placement) in plans.items():
        train = settings.train
        engine = f"deepspeed (ZeRO-{settings.deepspeed.zero_stage})" if train.engine == "deepspeed" else "ddp"
        print(f"{site}: {train.script or f'{engine} in {train.precision}'}, {placement.describe()}")
    if not private:
        for site in sorted(job.settings.sites.keys() - plans.keys()):
            print(f"Note: [sites.{site}] does nothing: this run has no site of that name.")
    if job.settings.train.script:
        _try_script(job, plans)
    else:
        _inspect(job, plans, private)
    if private:
        [(settings, _)] = plans.values()
        print("\nThis site would send:", *what_leaves(settings, private, code), sep="\n- ")
        if private.require.peers:
            print(f"It joins only a run whose other sites are {', '.join(private.require.peers)}.")
        print(on_the_budget(private.require, kit))
    print("Ready to run.")


def _try_script(job: Job, plans: Mapping[str, tuple[Settings, Placement]]) -> None:
    from sitefold.launch.local import run_script

    notes: list[str] = []
    for index, (site, plan) in enumerate(plans.items()):
        found = run_script(job, site, *plan, role="checking", site_index=index, site_count=len(plans))
        print(f"{site} took its first step: {found.trainable:,} parameters to train, {found.frozen:,} frozen")
        print(f"{site} before it: {describe_score(found.score.figures())}", flush=True)
        notes += found.notes
    for note in dict.fromkeys(notes):
        print(f"Note: {note}")


def _inspect(job: Job, plans: Mapping[str, tuple[Settings, Placement]], private: PrivateFile | None) -> None:
    from sitefold.launch.inspection import inspect_job

    ranks = {site: placement.ranks for site, (_, placement) in plans.items()}
    found = inspect_job(job, {site: settings for site, (settings, _) in plans.items()}, ranks, private)
    print(f"model: {job.settings.model.name}, {found.trainable:,} parameters to train, {found.frozen:,} frozen")
    for key, value in found.defaults.items():
        print(f"by default, {key} = {json.dumps(value)}")
    print()
    columns = found.sites.values()
    rows = [
        [name, *(f"{site.train_classes[label]:,} / {site.test_classes[label]:,}" for site in columns)]
        for label, name in enumerate(found.classes[:_MOST_CLASSES])
    ]
    if len(found.classes) > _MOST_CLASSES:
        rows.append([f"({len(found.classes) - _MOST_CLASSES:,} more classes)", *("" for _ in columns)])
    rows.append(["all", *(f"{site.train:,} / {site.test:,}" for site in columns)])
    print_table(["train / test samples", *found.sites], rows)
    print()
    for note in found.notes:
        print(f"Note: {note}")


def what_leaves(settings: Settings, private: PrivateFile, code: Sequence[str]) -> list[str]:
    """All that a job would send from one site, in plain words. docs/privacy.md has it in full."""
    privacy, federation, share, data = settings.privacy, settings.federation, private.share, settings.data
    kind, extras = kind_of(data.name), extras_of(federation.strategy)
    trained = "the adapters and a classifier's head" if settings.lora else "the model's weights"
    update = f"The change in {trained}{', less those of model.local' * bool(settings.model.local)}, in each round. "
    if privacy:
        unit = f"patient ({data.group})" if data.group else "sample, however many a patient has"
        unit += ", unless DICOM tags name patients" * (data.group is None and kind.has_own_images)
        update += f"It has noise: epsilon {privacy.epsilon:g} and delta {privacy.delta:g} over the whole run, "
        update += f"for each {unit}. "
    else:
        update += "It has no noise, and training samples can be partly rebuilt from it. "
    if federation.secure_aggregation:
        sites = len(private.require.peers or ()) + 1  # without them, the server says how many there are
        update += f"It is masked: the server sees only its sum with {threshold(federation, sites) - 1} "
        update += "or more other sites', and no sum if theirs are next to nothing. Its largest change shows, roughly."
    else:
        update += "The server sees it as it is."
    scored = f"{data.validation:.0%} of the training data" if data.validation else "the test data"
    lines = {
        update: True,
        f"No update or score that stands for under {share.fewest_patients} patients.": True,
        extras: extras,
        f"Exact scores on {scored}, twice a round, with no noise and no mask.": not privacy,
        f"One score of each final model on {scored}, and a count of patients, with noise from that budget.": privacy,
        f"Counts by class, and histograms of the scores, on {scored}.": share.class_counts and not privacy,
        f"The exact number of {'training patients and samples' if privacy else 'training and test samples'}, the "
        "steps taken, the time that they took, and the kind of any error.": True,
        "The budget that it has spent, with the noise and the sample rate.": privacy,
        "The training loss, and the numbers of skipped files and cut texts.": not privacy,
        "The number of training samples in each class.": share.class_counts and not privacy,
        f"The names of those classes that {share.fewest_patients} patients have.": (
            share.statistics and not privacy and not data.classes and not settings.train.script
        ),
        "The names of its table's columns, or the shape of a sample.": not settings.train.script,
        f"Each column's mean, deviation, categories and rough shares, of at least {share.fewest_patients} patients.": (
            kind.has_columns and share.statistics and not privacy
        ),
        f"For a regression, the targets' means and deviations, of {share.fewest_patients} patients or more.": (
            share.statistics and not privacy and not data.classes and not settings.train.script
        ),
        "Its engine, ranks and precision, but for what this file sets and does not share.": True,
        "A model trained on its data alone, which the other sites receive.": federation.compare_alone
        and share.own_model,
        "The script's first weights, if it is the first site.": settings.train.script,
        f"Anything that the job's own code chooses, for it runs with the site's rights: {', '.join(code)}.": code,
    }
    return [line for line, applies in lines.items() if applies]


def on_the_budget(require: Require, kit: Path) -> str:
    """The privacy budget spent so far, by the ledger where a deployed site keeps it."""
    file = Path(require.ledger or state_folder(kit) / LEDGER_FILE)
    if not (require.max_epsilon or file.exists()):
        return "No privacy budget has been spent."
    from sitefold.privacy.dp_budget import total_spent

    limit = f" of {require.max_epsilon:g}" if require.max_epsilon else ""
    spent = f"epsilon {total_spent(file, require):.3g}{limit}, at delta {require.delta:g}"
    return f"Earlier runs have spent {spent}, by {file}."
