"""`federation.weighting`: from a site's training samples to its weight in the mean."""

import math
from collections.abc import Callable

# By `federation.weighting`: from a site's training samples to its weight in the mean.
WEIGHTINGS: dict[str, Callable[[int], float]] = {
    "samples": lambda count: count,
    "sqrt": math.sqrt,
    "equal": lambda _: 1,
}
