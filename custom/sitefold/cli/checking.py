"""`check`."""

from argparse import Namespace

from sitefold.cli.arguments import overrides
from sitefold.cli.tables import print_table
from sitefold.launch.preflight import plan_sites
from sitefold.settings.job import numbered_sites, open_job, read_private_file, site_of

_MOST_CLASSES = 40


def check(arguments: Namespace) -> None:
    job = open_job(
        arguments.job, overrides(arguments) | ({"federation.sites": arguments.sites} if arguments.sites else {})
    )
    if arguments.site_file:  # one real site, whose data is its own
        plans = plan_sites(
            job, [site_of(job, arguments.site_file)], read_private_file(arguments.site_file), whole_federation=False
        )
    else:
        plans = plan_sites(job, numbered_sites(job.settings.federation.sites))
    federation = job.settings.federation
    print(f"{job.name}: {federation.rounds} round(s) of {federation.strategy}")
    for site, (settings, placement) in plans.items():
        train = settings.train
        engine = f"deepspeed (ZeRO-{settings.deepspeed.zero_stage})" if train.engine == "deepspeed" else "ddp"
        print(f"{site}: {train.script or f'{engine} in {train.precision}'}, {placement.describe()}")
    if not arguments.site_file:
        for site in sorted(job.settings.sites.keys() - plans.keys()):
            print(f"Note: [sites.{site}] does nothing: this run has no site of that name.")
    if job.settings.train.script:
        print("The settings are sound. The script's own data and model are not checked.")
        return

    from sitefold.launch.inspection import inspect_job

    ranks = {site: placement.ranks for site, (_, placement) in plans.items()}
    found = inspect_job(job, {site: settings for site, (settings, _) in plans.items()}, ranks)
    print(f"model: {job.settings.model.name}, {found.trainable:,} parameters to train, {found.frozen:,} frozen\n")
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
    print("Ready to run.")
