"""Tables as a header and rows of plain text, for the page and the terminal alike."""

import math
from collections import defaultdict

from sitefold.metrics.catalog import metric_names
from sitefold.report import formats
from sitefold.report.records import Record, StoredRun, dig, site_total
from sitefold.report.scores import criterion, direction, scored_on
from sitefold.runs.folder import beside_global
from sitefold.settings.job import in_order
from sitefold.settings.reading import flatten

Table = tuple[list[str], list[list[str]]]
_MEANS = ("accuracy", "mae", "loss")  # over samples, so that the sites' weighted mean is the pooled figure


def comparison_metric(result: Record) -> str | None:
    scores = [score for row in (result.get("comparison") or {}).values() for score in row.values()]
    names = metric_names(scores)
    return criterion(result).name if criterion(result).name in names else next(iter(names), None)


def comparison_table(result: Record) -> Table:
    """The federated model and each site's own, on each site's test data. No rows if the run did not compare."""
    metric = comparison_metric(result)
    if metric is None:
        return [], []
    comparison = result["comparison"]
    sites = in_order(list({site for row in comparison.values() for site in row}))
    labels = {"global": "federated"} | {
        site: f"{site} alone" for site in in_order(list(comparison)) if site != "global"
    }
    rows = []
    for model, label in labels.items():
        values = [dig(comparison, model, site, metric) for site in sites]
        mean = _mean(comparison, model, sites, metric)
        rows.append([label, *(formats.metric(metric, value) for value in [*values, mean])])
    title = f"{metric} on the {scored_on(result)} data of"
    return [title, *sites, "all sites" if metric in _MEANS else "weighted mean"], rows


def comparison_verdict(result: Record) -> str | None:
    metric = comparison_metric(result)
    if metric is None or not (sign := direction(result, metric)):
        return None  # only the user knows which way their own metric improves
    comparison = result["comparison"]
    sites = list(comparison["global"])

    def wins(pairs: list[tuple[float | None, float | None]]) -> str | None:
        gains = [sign * (shared - own) for shared, own in pairs if shared is not None and own is not None]
        return f"{sum(gain > 0 for gain in gains)} of {len(gains)} sites" if gains else None

    at_home = wins(
        [
            (dig(comparison, "global", site, metric), dig(comparison, beside_global(site), site, metric))
            for site in sites
        ]
    )
    overall = wins(
        [
            (_mean(comparison, "global", sites, metric), _mean(comparison, beside_global(s), sites, metric))
            for s in sites
        ]
    )
    if not at_home:
        return None
    verdict = f"On their own {scored_on(result)} data, {at_home} do better with the federated model than alone"
    return f"{verdict}; on all sites' data, {overall} do." if overall else f"{verdict}."


def _mean(comparison: Record, model: str, sites: list[str], metric: str) -> float | None:
    """None unless every site scored the model: a mean over only some could not be compared with the other rows."""
    values = [dig(comparison, model, site, metric) for site in sites]
    samples = [dig(comparison, model, site, "samples") or 0 for site in sites]
    if None in values or not sum(samples):
        return None
    return float(sum(value * n for value, n in zip(values, samples, strict=True)) / sum(samples))


def runs_table(results: dict[str, Record]) -> Table:
    """One row for each named run."""
    metrics = metric_names(result.get("final") for result in results.values())
    rows = [
        [
            name,
            result.get("job") or formats.UNKNOWN,
            result.get("status") or formats.UNKNOWN,
            formats.count(result.get("rounds_completed")),
            *(formats.metric(metric, dig(result, "final", metric)) for metric in metrics),
            formats.count(dig(result, "final", "samples")),
            formats.duration(result.get("seconds")),
            formats.size(site_total(result, "bytes_sent")),
        ]
        for name, result in results.items()
    ]
    samples = " or ".join(sorted(set(map(scored_on, results.values())))) + " samples"
    return ["run", "job", "status", "rounds", *metrics, samples, "time", "sent"], rows


def differences_table(results: dict[str, Record]) -> Table:
    """The settings that are not the same in all runs."""
    settings = [flatten(result.get("settings") or {}) for result in results.values()]
    keys = dict.fromkeys(key for flat in settings for key in flat)
    rows = [[key, *(formats.setting(flat.get(key)) for flat in settings)] for key in keys]
    return ["setting", *results], [row for row in rows if len(set(row[1:])) > 1]


def sites_table(run: StoredRun) -> Table:
    """One row a site, in the order of `run.sites`. A column that no site has filled is left out."""
    sites = [dig(run.result, "sites", name) or {} for name in run.sites]
    columns = {
        "train samples": [formats.count(site.get("train_samples")) for site in sites],
        f"{scored_on(run.result)} samples": [formats.count(site.get("test_samples")) for site in sites],
        "skipped files": [formats.count(site.get("skipped_files") or None) for site in sites],
        "cut texts": [formats.count(site.get("cut_texts") or None) for site in sites],
        "privacy spent": [_spent(site.get("privacy")) for site in sites],
        "rounds joined": [formats.count(site.get("rounds_joined")) for site in sites],
        "sent": [formats.size(site.get("bytes_sent")) for site in sites],
        "received": [formats.size(site.get("bytes_received")) for site in sites],
        **{key: [formats.setting(site.get(key)) for site in sites] for key in ("engine", "ranks", "precision")},
    }
    filled = {title: cells for title, cells in columns.items() if set(cells) != {formats.UNKNOWN}}
    return ["site", *filled], [list(row) for row in zip(run.sites, *filled.values(), strict=True)]


def _spent(privacy: Record | None) -> str:
    """Rounded up, so that it never says less than was spent."""
    return f"ε {math.ceil(privacy['epsilon'] * 1000) / 1000:g}, δ {privacy['delta']:g}" if privacy else formats.UNKNOWN


def missed_table(run: StoredRun) -> Table:
    rounds = defaultdict(list)
    for record in run.rounds:
        for site, cause in (record.get("missed") or {}).items():
            rounds[site, cause].append(record["round"])
    rows = [[site, cause, _ranges(numbers)] for (site, cause), numbers in rounds.items()]
    sites = run.sites
    return ["site", "cause", "missed rounds"], sorted(rows, key=lambda row: sites.index(row[0]))


def _ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 7] as "1–3, 7"."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(
        f"{first}–{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)
    )
