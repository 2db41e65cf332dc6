"""The commands that start, follow and stop runs."""

import json
import shlex
import sys
from argparse import Namespace
from typing import Any

from sitefold.cli import print_table
from sitefold.cli.arguments import overrides
from sitefold.cli.reports import print_summary
from sitefold.config.job import open_job
from sitefold.data.names import counted
from sitefold.launch import control, local
from sitefold.launch.node import join_site, serve_allocation
from sitefold.launch.starting import detach
from sitefold.metrics.score import metric_names
from sitefold.report import UNKNOWN, format_duration, format_metric
from sitefold.runs.folder import RunFolder
from sitefold.runs.journal import describe_score
from sitefold.runs.status import Overview

_SCORES_SHOWN = 10


def run(arguments: Namespace) -> None:
    if arguments.detach:
        detach()
    options = {name: getattr(arguments, name) for name in ("on", "out", "resume", "from_round")}
    print_summary(control.run(arguments.job, settings=overrides(arguments), **options).folder)


def stats(arguments: Namespace) -> None:
    print_summary(control.gather_statistics(arguments.job, overrides(arguments), arguments.on, arguments.out).path)


def train(arguments: Namespace) -> None:
    job = open_job(arguments.job, overrides(arguments))
    if arguments.detach:
        detach()
    if result := local.train(job, arguments.out, arguments.resume, arguments.from_round):
        print_summary(result.folder)


def join(arguments: Namespace) -> None:
    join_site(open_job(arguments.job, overrides(arguments)), arguments.node, arguments.site_file)


def node(arguments: Namespace) -> None:
    serve_allocation()


def status(arguments: Namespace) -> None:
    seen = control.status(_folder(arguments), arguments.on)
    if arguments.json:
        print(json.dumps(seen, indent=2, ensure_ascii=False))
    else:
        _print_status(seen)
    if seen["status"] == "unknown":
        sys.exit(1)


def attach(arguments: Namespace) -> None:
    control.attach(folder := _folder(arguments), arguments.on)
    print_summary(folder.path)


def stop(arguments: Namespace) -> None:
    before = (folder := _folder(arguments)).read_result()["status"]
    control.stop(folder, arguments.on)
    result = folder.read_result()
    ending = "Stopped" if before == "running" and result["status"] == "interrupted" else "It had already ended"
    print(f"{ending}: {result['status']} after {counted(result['rounds_completed'], 'round')}.")
    if result["status"] != "completed":
        print(f"To go on, give the run's command again with --resume --out {shlex.quote(str(arguments.run))}")


def _folder(arguments: Namespace) -> RunFolder:
    return RunFolder(arguments.run.expanduser().resolve())


def _print_status(seen: Overview) -> None:
    of_all = f" of {seen['rounds_planned']}" if seen["rounds_planned"] else ""
    if seen["status"] == "running":
        parts = [f"round {seen['round']}{of_all}"] if seen["round"] else []
        if seen["phase"] != "training":
            parts.append(seen["phase"])
        if seen["seconds_left"]:
            parts.append(f"about {format_duration(max(1, round(seen['seconds_left'])))} left")
        print(f"{seen['job']}: running, {', '.join(parts)}")
    elif seen["status"] == "unknown":
        print(f"{seen['job']}: unknown")
    else:
        print(f"{seen['job']}: {seen['status']} after round {seen['round']}{of_all}")
    if seen["error"]:
        print(seen["error"].rstrip())
    if seen["sites"]:
        print()
        rows = [[name, _state(site), _last_sign(site)] for name, site in seen["sites"].items()]
        print_table(["site", "state", "last sign of life"], rows)
    if scores := seen["scores"][-_SCORES_SHOWN:]:
        names = metric_names([{key: value for key, value in score.items() if key != "round"} for score in scores])
        print()
        rows = [[str(score["round"]), *(format_metric(name, score.get(name)) for name in names)] for score in scores]
        print_table(["after round", *names], rows)
    if best := seen["best"]:
        print(f"\nBest model: {describe_score(best)}, after round {best['round']}")


def _state(site: dict[str, Any]) -> str:
    step = f", step {site['step']}/{site['steps']}" if site["step"] else ""
    missed = f" (missed the last {counted(count, 'round')})" if (count := site.get("missed_rounds")) else ""
    return site["state"] + (f": {site['cause']}" if site["cause"] else step) + missed


def _last_sign(site: dict[str, Any]) -> str:
    if site["silent_seconds"] is None:
        return site["last_seen"] or UNKNOWN
    return f"{format_duration(round(site['silent_seconds']))} ago"
