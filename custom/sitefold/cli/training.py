"""`run`, `train`, `join` and `node`."""

import shlex
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sitefold.cli.arguments import overrides
from sitefold.cli.reports import print_summary
from sitefold.launch.detaching import Started, detach
from sitefold.runs.result import Result
from sitefold.settings.job import open_job


def run(arguments: Namespace) -> None:
    from sitefold.launch import federated

    options = {name: getattr(arguments, name) for name in ("sites", "on", "out", "resume", "from_round")}
    _see_through(arguments, partial(federated.launch, arguments.job, overrides(arguments), **options))


def _see_through(arguments: Namespace, launch: Callable[..., Result | None]) -> None:
    def to_its_end(started: Started | None = None) -> None:
        if result := launch(started=started):
            print_summary(result.folder)

    if not arguments.detach:
        return to_its_end()
    folder = detach(to_its_end)
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    print(f"It goes on in the background. `sitefold status {shlex.quote(str(shown))}`; also `attach` and `stop`.")
    return print(f"Run folder:  {shown}")


def train(arguments: Namespace) -> None:
    from sitefold.launch import local

    job = open_job(arguments.job, overrides(arguments))
    _see_through(arguments, partial(local.train, job, arguments.out, arguments.resume, arguments.from_round))


def join(arguments: Namespace) -> None:
    from sitefold.launch import node

    node.join(open_job(arguments.job, overrides(arguments)), arguments.node, arguments.site_file)


def node(arguments: Namespace) -> None:
    from sitefold.launch.node import serve_allocation

    serve_allocation()
