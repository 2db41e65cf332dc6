"""Sites that have taken the job, and whose scheduler has not yet started it.

NVFlare does not say whether a site has a scheduler. But it stops the job when a site's process dies as it starts,
and reports a site that has gone. So a site that took the job and is neither heard nor reported is still waiting.
"""

from collections.abc import Callable, Iterable

from sitefold.server.exchange import Exchange

_STILL_QUEUED = (
    "its process had not started in time, as when it waits in a scheduler's queue (federation.start_timeout, "
    "or round_timeout once enough sites are ready)"
)


class SchedulerQueue:
    def __init__(self) -> None:
        self._waiting: set[str] = set()
        self._told: set[str] = set()
        self._gone: Callable[[str], object] = lambda site: False

    def expect(self, sites: Iterable[str], gone: Callable[[str], object]) -> None:
        self._waiting, self._gone = set(sites), gone

    def left(self, site: str) -> None:
        self._waiting.discard(site)

    def holds(self, exchange: Exchange, site: str, remaining: float | None, overdue: bool) -> bool:
        """Whether the queue explains this site's silence. It does so only while the run starts, until the deadline."""
        if site not in self._waiting or not exchange.instructions[site].starts_up or self._gone(site):
            return False
        if remaining == 0:
            exchange.miss(site, _STILL_QUEUED)
        elif overdue and site not in self._told:
            self._told.add(site)
            text = (
                f"{site} has taken the job, and may be in a scheduler's queue. Waiting up to federation.start_timeout."
            )
            exchange.journal.emit("note", text=text)
        return True

    def at_stop(self) -> str:
        """What to add when NVFlare stops the job, for it gives no cause."""
        if not self._waiting:
            return ""
        return (
            f" {', '.join(sorted(self._waiting))} had not started. NVFlare stops a job when a site's process fails to "
            "start, or stays in Slurm's queue past that site's pending_timeout."
        )
