"""The live table: one row for the run and one for each site. What is worth keeping is printed above it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from sitefold.runs.events import Event, describe, describe_score, describe_speed

_KEPT = {"start": "bold", "score": "", "note": "yellow", "fault": "red", "account": "red"}


@contextmanager
def live_table() -> Iterator[Callable[[Event], None]]:
    name, state = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[state]}", markup=False)
    with Progress(name, BarColumn(20), state, transient=True, refresh_per_second=4) as progress:
        yield _Rows(progress).show


class _Rows:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._run = progress.add_task("run", total=None, state="starting")
        self._sites: dict[str, TaskID] = {}
        self._rounds = 0

    def show(self, event: Event) -> None:
        update = self._progress.update
        if event["kind"] in _KEPT:
            style = _KEPT[event["kind"]]
            self._progress.console.print(describe(event), style=style, markup=False, highlight=False, soft_wrap=True)
        match event:
            case {"kind": "start", "sites": sites, "rounds": rounds, "done": done}:
                self._rounds = rounds
                self._sites = {site: self._progress.add_task(site, total=None, state="starting") for site in sites}
                update(self._run, total=self._rounds, completed=done, state="waiting for the sites")
            case {"kind": "round", "round": number, "trainers": trainers}:
                update(self._run, completed=number - 1, state=f"round {number} of {self._rounds}")
                for site, row in self._sites.items():
                    update(row, total=1, completed=0, state="training" if site in trainers else "scoring only")
            case {"kind": "phase", "text": text}:
                update(self._run, completed=self._rounds, state=text)
            case {"kind": "step", "site": site, "done": done, "steps": steps, "loss": loss} if site in self._sites:
                shown = "not finite" if loss is None else f"{loss:.4f}"
                state = f"step {done}/{steps}  loss {shown}  {describe_speed(event['samples_per_second'])}"
                update(self._sites[site], total=steps, completed=done, state=state)
            case {"kind": "update", "site": site, "score": score}:
                update(self._sites[site], total=1, completed=1, state=f"sent: {describe_score(score)}")
            case {"kind": "fault", "site": site}:
                update(self._sites[site], total=1, completed=0, state="left out")
