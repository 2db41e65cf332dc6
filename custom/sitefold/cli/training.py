"""`run`, `train`, `join` and `node`."""

from argparse import Namespace

from sitefold.cli.arguments import overrides
from sitefold.cli.reports import print_summary
from sitefold.settings.job import open_job


def run(arguments: Namespace) -> None:
    from sitefold.launch import federated

    options = {name: getattr(arguments, name) for name in ("sites", "on", "out", "resume")}
    print_summary(federated.run(arguments.job, settings=overrides(arguments), **options).folder)


def train(arguments: Namespace) -> None:
    from sitefold.launch import local

    if result := local.train(open_job(arguments.job, overrides(arguments)), arguments.out, arguments.resume):
        print_summary(result.folder)


def join(arguments: Namespace) -> None:
    from sitefold.launch import node

    node.join(open_job(arguments.job, overrides(arguments)), arguments.node, arguments.site_file)


def node(arguments: Namespace) -> None:
    from sitefold.launch.node import serve_allocation

    serve_allocation()
