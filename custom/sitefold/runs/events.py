"""What happens in a run, as records that any display can follow, here or across a network."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from sitefold.errors import RunError
from sitefold.metrics.score import MEAN_OF, NOISED_BY, metric_named, metric_names
from sitefold.runs.folder import RunFolder, read_lines

Event = dict[str, Any]
POLL_SECONDS = 0.05


def describe_score(score: dict[str, Any] | None, names: list[str] | None = None) -> str:
    """With no `names`, the few that fit a line."""
    if not score:
        return "no score"
    parts = [
        f"{name} {'not finite' if score[name] is None else format(score[name], _style(name))}"
        + " (weighted mean)" * (name in score.get(MEAN_OF, ()))
        for name in names or [name for name in metric_names([score]) if metric_named(name).brief]
    ]
    if NOISED_BY in score:
        return f"{', '.join(parts)}, with privacy noise of ± {score[NOISED_BY]:{_style(metric_names([score])[0])}}"
    return f"{', '.join(parts)} on {score['samples']:,} samples"


def _style(metric: str) -> str:
    known = metric_named(metric)
    return ".2%" if known.percent else ",.0f" if known.is_count else ".4f"


def describe_speed(samples_per_second: float) -> str:
    return f"{samples_per_second:,.{0 if samples_per_second >= 10 else 2}f} samples/s"


def describe(event: Event) -> str | None:
    """One plain line, or None for an event that only a live display needs."""
    match event:
        case {"kind": "start", "job": job, "sites": sites, "rounds": rounds, "done": done}:
            resuming = f", resuming after round {done}" if done else ""
            return f"{job}: {len(sites)} site{'s' * (len(sites) > 1)}, {rounds} round{'s' * (rounds > 1)}{resuming}"
        case {"kind": "step", "site": site, "round": number, "done": done, "steps": steps, "loss": loss}:
            return (
                f"round {number}  {site}  step {done}/{steps}  epoch {event['epoch']:.2f}  "
                f"loss {'not finite' if loss is None else format(loss, '.4f')}  lr {event['lr']:.3g}  "
                f"{describe_speed(event['samples_per_second'])}"
            )
        case {"kind": "update", "site": site, "round": number, "score": score, "seconds": seconds}:
            return f"round {number}  {site}  trained in {seconds:.1f} s; its own model: {describe_score(score)}"
        case {"kind": "score", "round": number, "score": score}:
            when = f"after round {number}" if number else "at the start"
            return f"global model {when}: {describe_score(score, event.get('shown'))}"
        case {"kind": "fault", "site": site, "round": number, "cause": cause}:
            return f"{f'round {number}' if number else 'start-up'}  {site} is left out: {cause}"
        case {"kind": "stall", "site": site, "stalled": True}:
            return f"{site} has made no progress for a minute or more, and may be hung. The run is waiting for it."
        case {"kind": "stall", "site": site}:
            return f"{site} is no longer holding up the run."
        case {"kind": "account", "site": site, "text": text}:
            return f"{site}: {text}"
        case {"kind": "note", "text": text}:
            return str(text)
    return None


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
