"""`federation.weighting`: from a site's training samples to its weight in the mean."""

import math
from collections.abc import Callable

WEIGHTINGS: dict[str, Callable[[int], float]] = {
    "samples": lambda samples: samples,
    "sqrt": math.sqrt,
    "equal": lambda _: 1,
}
