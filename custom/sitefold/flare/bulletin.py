"""What the server tells an admin of a run's progress, as part of NVFlare's `show_stats`.

Every role may ask for that, while an app's own command is for a project admin alone. But it takes no arguments, so
each answer holds the latest events, and the admin picks out those that it has not seen.
"""

import threading
from typing import Any

from sitefold.runs.folder import RunFolder
from sitefold.runs.overview import overview
from sitefold.runs.tracker import Tracker

STATS_GROUP = "sitefold"
_EVENT_SECONDS = 60.0
_MOST_SCORES = 1000


class Bulletin:
    def __init__(self, folder: RunFolder) -> None:
        """Make it before the run writes its first event."""
        self._folder, self._tracker = folder, Tracker(folder, folder.end_of_events())
        self._lock = threading.Lock()

    def latest(self) -> dict[str, Any]:
        with self._lock:
            self._tracker.read()
            seen = overview(self._folder, self._folder.read_result(), self._tracker)
            seen["scores"] = seen["scores"][-_MOST_SCORES:]
            return {"overview": seen, "events": self._tracker.recent(_EVENT_SECONDS)}
