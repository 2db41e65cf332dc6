"""A run's results as HTML pages and as tables. Here: the formats of their numbers, in which None is a dash."""

import json

from sitefold.metrics.score import metric_named

UNKNOWN = "–"


def format_count(value: float | None) -> str:
    """A whole number, such as 12,345."""
    return UNKNOWN if value is None else f"{value:,.0f}"


def format_percent(value: float | None) -> str:
    """A share of 1, such as 12.3%."""
    return UNKNOWN if value is None else f"{value:.1%}"


def format_number(value: float | None) -> str:
    """A number to four significant digits."""
    return UNKNOWN if value is None else f"{value:#.4g}".removesuffix(".")


def format_metric(name: str, value: float | None) -> str:
    """A metric's value as a percentage, a count or a number, as the metric declares."""
    metric = metric_named(name)
    if metric.percent and (value or 0) <= 1:  # a Client API script may give it out of 100
        return format_percent(value)
    return format_count(value) if metric.is_count else format_number(value)


def format_size(value: float | None) -> str:
    """A number of bytes, such as 1.25 GB."""
    if value is None:
        return UNKNOWN
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:,.2f} TB"


def format_duration(seconds: float | None) -> str:
    """A length of time, such as 3 min 20 s."""
    if seconds is None:
        return UNKNOWN
    if seconds < 119.5:
        return f"{round(seconds, 3):.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_setting(value: object) -> str:
    """A setting's value as a job's file has it, but a text without its quotes."""
    if value is None:
        return UNKNOWN
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
