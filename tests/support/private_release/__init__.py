"""A half-done private run of release 626efdd, on patients with three visits each, and its sites' ledgers.

`regenerate.py` writes `run/`. Nothing in it may be edited to make a test pass.
"""

from pathlib import Path

from release_2 import AS_WRITTEN

RUN = Path(__file__).parent / "run"
SETTINGS = AS_WRITTEN | {
    "federation.patience": 9,
    "privacy.epsilon": 3.0,
    "data.group": "patient_id",
    "data.classes": ["died", "survived"],
    "data.features": ["age"],
    "data.ignore": [],
    "data.bounds.age": [18, 100],
}
