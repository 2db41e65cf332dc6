"""The figures of the table jobs in docs/jobs.md: means over seeds, each a run of the real product."""

import argparse
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import sitefold
from sitefold.config.reading import parse_assignment
from sitefold.runs.folder import GLOBAL, RunFolder

METRICS = {"heart_table": ("accuracy", "auc"), "brca_survival": ("c_index",), "biopsy_table": ("accuracy", "auc")}


def run(job: str, out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if not out.exists() or sitefold.Result.load(out).status != "completed":
        sitefold.run(job, out=out, settings=settings, resume=out.exists(), quiet=True)
    return RunFolder(out).read_result()


def over_sites(scores: list[dict[str, Any]], metric: str) -> float:
    """Each site counts once, as in FLamby. One where the metric is undefined is left out."""
    return mean(score[metric] for score in scores if metric in (score or ()))


def show(title: str, values: list[float]) -> None:
    print(f"{title}: {mean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else ""), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=METRICS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.validation=0.25")
    parser.add_argument("--out", type=Path, default=Path("runs/clinical"), help="runs found here are used again")
    arguments = parser.parse_args()
    job, settings = arguments.job, dict(map(parse_assignment, arguments.set))
    results = [run(job, arguments.out / f"{job}-{seed}", settings | {"seed": seed}) for seed in range(arguments.seeds)]
    for metric in (name for name in METRICS[job] if name in results[0]["final"]):  # [privacy] gives only one
        show(f"{metric}, overall", [result["final"][metric] for result in results])
        by_site = [[site["score"] for site in result["sites"].values()] for result in results]
        show(f"{metric}, mean over sites", [over_sites(scores, metric) for scores in by_site])
    tables, metric = [result["comparison"] for result in results if result["comparison"]], METRICS[job][0]
    for site in results[0]["sites"] if tables else ():
        for title, owner in (("alone", site), ("federated", GLOBAL)):
            show(f"{site}, {title}: {metric} at home", [table[owner][site][metric] for table in tables])
            elsewhere = [[score for other, score in table[owner].items() if other != site] for table in tables]
            show(f"{site}, {title}: {metric} elsewhere", [over_sites(scores, metric) for scores in elsewhere])


if __name__ == "__main__":
    main()
