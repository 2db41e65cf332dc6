"""Numbers such as -999, 99 or 0 that stand for a missing value."""

import numpy as np

from sitefold.data.tables.columns import Column

_NINES = [10**digits - less for digits in range(2, 9) for less in (1, 2, 3)]  # 99, 98, 97, 999...
_USUAL = [9, 99.9, 999.9, 99.99, 999.99, 888, 8888, *_NINES]
_CODES = {*_USUAL, *(-code for code in _USUAL), -1, -7, -8, -77, -88}
_SAMPLE = 20_000


def codes_apart(column: Column) -> dict[float, bool]:
    """Usual codes at the ends of a column, with a gap before its other values; and whether each lies far out."""
    sample, found = column.values[:: len(column.values) // _SAMPLE + 1], {}
    for code in sorted({*column.ends} & {0, *_CODES}, key=abs, reverse=True):
        rest = sample[~np.isnan(sample) & ~np.isin(sample, list(_CODES) if code else 0)]
        if len(levels := np.unique(rest)) < 2 or len(rest) < 10:
            continue
        if (gap := np.abs(levels - code).min()) > 3 * np.median(np.diff(levels)):
            count = np.count_nonzero(sample == code)
            is_lone_negative = code < 0 <= levels[0] and (count > 1 or code <= -9)
            is_far = (gap > 2 * rest.std() and count > 2) or (gap > 3 * np.ptp(levels) and abs(code) > 9)
            found[code] = bool(code and (is_far or is_lone_negative))
    return found
