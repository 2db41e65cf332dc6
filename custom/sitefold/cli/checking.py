"""`check`."""

import json
from argparse import Namespace
from collections.abc import Mapping

from sitefold.cli.arguments import overrides
from sitefold.cli.tables import print_table
from sitefold.launch.disclosure import on_the_budget, what_leaves
from sitefold.launch.preflight import plan_sites
from sitefold.runs.events import describe_score
from sitefold.runs.job_copy import own_code
from sitefold.settings.defaults import choose_defaults, with_defaults
from sitefold.settings.job import Job, numbered_sites, open_job, read_private_file, site_of
from sitefold.settings.schema import PrivateFile, Settings
from sitefold.site.devices import Placement

_MOST_CLASSES = 40


def check(arguments: Namespace) -> None:
    job = open_job(
        arguments.job, overrides(arguments) | ({"federation.sites": arguments.sites} if arguments.sites else {})
    )
    private = read_private_file(arguments.site_file) if arguments.site_file else None
    if private:  # one real site, whose data is its own
        plans = plan_sites(job, [site_of(job, arguments.site_file)], private, whole_federation=False)
    else:
        plans = plan_sites(job, numbered_sites(job.settings.federation.sites))
    federation = with_defaults(job.settings, choose_defaults(job.settings)).federation
    print(f"{job.name}: {federation.rounds} round(s) of {federation.strategy}")
    for site, (settings, placement) in plans.items():
        train = settings.train
        engine = f"deepspeed (ZeRO-{settings.deepspeed.zero_stage})" if train.engine == "deepspeed" else "ddp"
        print(f"{site}: {train.script or f'{engine} in {train.precision}'}, {placement.describe()}")
    if not arguments.site_file:
        for site in sorted(job.settings.sites.keys() - plans.keys()):
            print(f"Note: [sites.{site}] does nothing: this run has no site of that name.")
    if job.settings.train.script:
        _try_script(job, plans)
    else:
        _inspect(job, plans, private)
    for settings, _ in plans.values() if private else ():
        assert private
        print(
            "\nThis site would send:",
            *(f"- {line}" for line in what_leaves(settings, private, own_code(job))),
            sep="\n",
        )
        if private.require.peers:
            print(f"It joins only a run whose other sites are {', '.join(private.require.peers)}.")
        print(on_the_budget(private, arguments.site_file) or "")
    print("Ready to run.")


def _try_script(job: Job, plans: Mapping[str, tuple[Settings, Placement]]) -> None:
    from sitefold.launch.script_trials import run_script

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
