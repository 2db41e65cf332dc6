"""Reading a run's events as another process writes them."""

import time
from collections.abc import Callable, Iterator

from sitefold.errors import RunError
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder, read_lines

POLL_SECONDS = 0.05


def new_events(folder: RunFolder, offset: int) -> Iterator[list[Event]]:
    """Each time, the events written since the last."""
    while True:
        events, offset = read_lines(folder.events, offset)
        yield events


def follow(folder: RunFolder, offset: int, trouble: Callable[[], str | None]) -> Iterator[Event]:
    """The events up to the end. `trouble` says why no more can come, as when the writer is dead."""
    batches = new_events(folder, offset)
    while True:
        problem = trouble()  # asked first: the writer may finish and exit between the two looks
        for event in next(batches):
            yield event
            if event["kind"] == "end":
                return
        if problem:
            raise RunError(problem)
        time.sleep(POLL_SECONDS)
