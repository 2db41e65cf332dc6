"""A run at a glance, as `sitefold status --json` prints it."""

import time
from dataclasses import asdict, replace
from datetime import UTC, datetime
from statistics import median
from typing import Any

from sitefold.runs.folder import RunFolder, read_lines
from sitefold.runs.presence import read_presence
from sitefold.runs.tracker import SiteState, Tracker

FORMAT = 1
Overview = dict[str, Any]


def overview(folder: RunFolder, result: dict[str, Any], tracker: Tracker) -> Overview:
    running, now, heard = result["status"] == "running", time.time(), read_presence(folder)
    sites = {}
    for site in tracker.sites or result["sites"] or result.get("sites_asked") or ():
        state = tracker.sites.get(site, SiteState())
        if not running and state.state != "left out":
            state = SiteState("finished" if result["status"] == "completed" else "stopped")
        elif tracker.stalled.get(site) and state.state != "left out":
            state = replace(state, state="stalled", cause="no progress for a minute or more")
        seen = max(heard.get(site, 0), tracker.last_seen.get(site, 0))
        sites[site] = asdict(state) | {
            "missed_rounds": tracker.missed[site],
            "last_seen": datetime.fromtimestamp(seen, UTC).isoformat(timespec="seconds") if seen else None,
            "silent_seconds": round(max(0, now - seen), 1) if seen and running else None,
        }
    scores = tracker.scores or {line["round"]: line["global"] for line in read_lines(folder.metrics)[0]}
    return {
        "format": FORMAT,
        **{key: result.get(key) for key in ("job", "id", "status", "error", "rounds_completed", "rounds_planned")},
        "round": (running and tracker.round) or result["rounds_completed"],
        "phase": tracker.phase if running else None,
        "seconds_left": _seconds_left(result, tracker, now) if running and not any(tracker.stalled.values()) else None,
        "sites": sites,
        "scores": [{"round": number, **score} for number, score in sorted(scores.items()) if score],
        "best": result.get("best"),
        "final": result["final"],
    }


def _seconds_left(result: dict[str, Any], tracker: Tracker, now: float) -> float | None:
    """Until the last planned round ends, at the pace of the latest rounds, or else of the slowest site in this one."""
    done, planned = result["rounds_completed"], result.get("rounds_planned")
    spent = now - tracker.round_began if tracker.round_began and tracker.round == done + 1 else 0.0
    shares = [site.step / site.steps for site in tracker.sites.values() if site.step and site.steps]
    if tracker.round_seconds:
        pace = median(tracker.round_seconds)
    elif done:
        pace = result["seconds"] / done
    elif spent and shares:
        pace = spent / min(shares)
    else:
        return None
    return round(max(0.0, (planned - done) * pace - min(spent, pace)), 1) if planned else None
