from functools import cache

import pytest


@pytest.fixture(scope="session", autouse=True)
def remembered_renyi_divergences():
    """Opacus works out this pure function anew for every epsilon, which would be most of these tests' time."""
    from opacus.accountants.analysis import rdp

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rdp, "_compute_rdp", cache(rdp._compute_rdp))
        yield
