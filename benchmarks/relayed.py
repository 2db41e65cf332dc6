"""A real deployment on this machine, whose sites each reach the server through a relay that can be slowed down."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from sitefold.flare.deployment import Admin
from sitefold.flare.provisioning import SERVER, provision
from sitefold.processes import ProcessTree, reserve_port

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from commands import Command, metrics, result
from job_folders import write_job
from relay import Relay

__all__ = ["Command", "approve", "deployment", "metrics", "result", "write_job"]


def approve(job: Path, admin: Path, sites: Sequence[str]) -> None:
    for site in sites:
        Command("sitefold", "site", "approve", admin.with_name(site), job, cwd=job.parent).finish()


@contextmanager
def deployment(folder: Path, sites: Sequence[str]) -> Iterator[tuple[Path, list[Relay], Relay]]:
    """The admin's kit, each site's relay, and one more relay that is before nobody yet."""
    with ExitStack() as stack:
        tree, port = stack.enter_context(ProcessTree()), stack.enter_context(reserve_port()).getsockname()[1]
        spare, *relays = (stack.enter_context(closing(Relay(port))) for _ in range(len(sites) + 1))
        kits = provision(folder, sites, port)
        for site, relay in zip(sites, relays, strict=True):
            relay.put_before(kits.root / site)
        for party in (SERVER, *sites):
            kits.start(party, tree, folder / f"{party}.log", {})
        with Admin(kits.admin, 120) as admin:
            admin.wait_for_sites(lambda connected: len(connected) == len(sites), 120)
        yield kits.admin, relays, spare
