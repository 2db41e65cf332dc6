"""The live table: one row for the run and one for each site. What is worth keeping is printed above it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from sitefold.runs.events import Event, describe, describe_score, describe_speed
from sitefold.terminal import guard_output, printable, unguarded

_KEPT = {"start": "bold", "score": "", "note": "yellow", "stall": "yellow", "fault": "red", "account": "red"}


@contextmanager
def live_table() -> Iterator[Callable[[Event], None]]:
    name, state = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[state]}", markup=False)
    console = Console(file=unguarded(sys.stdout), markup=False, emoji=False, highlight=False)
    with Progress(name, BarColumn(20), state, console=console, transient=True, refresh_per_second=4) as progress:
        guard_output()  # rich has put its own streams in place, until it ends
        yield _Rows(progress).show


class _Rows:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._run = progress.add_task("run", total=None, state="starting")
        self._sites: dict[str, TaskID] = {}
        self._rounds = 0

    def show(self, event: Event) -> None:
        update, add = self._progress.update, self._progress.add_task
        if event["kind"] in _KEPT:
            self._progress.console.print(printable(describe(event) or ""), style=_KEPT[event["kind"]], soft_wrap=True)
        match event:
            case {"kind": "start", "sites": sites, "rounds": rounds, "done": done}:
                self._rounds = rounds
                self._sites = {site: add(printable(site), total=None, state="starting") for site in sites}
                update(self._run, total=self._rounds, completed=done, state="waiting for the sites")
            case {"kind": "round", "round": number, "trainers": trainers}:
                update(self._run, completed=number - 1, state=f"round {number} of {self._rounds}")
                for site, row in self._sites.items():
                    update(row, total=1, completed=0, state="training" if site in trainers else "scoring only")
            case {"kind": "phase", "text": text}:
                update(self._run, completed=self._rounds, state=printable(text))
            case {"kind": "step", "site": site, "done": done, "steps": steps, "loss": loss} if site in self._sites:
                shown = "not finite" if loss is None else f"{loss:.4f}"
                state = f"step {done}/{steps}  loss {shown}  {describe_speed(event['samples_per_second'])}"
                update(self._sites[site], total=steps, completed=done, state=state)
            case {"kind": "update", "site": site, "score": score}:
                update(self._sites[site], total=1, completed=1, state=printable(f"sent: {describe_score(score)}"))
            case {"kind": "fault", "site": site}:
                update(self._sites[site], total=1, completed=0, state="left out")
