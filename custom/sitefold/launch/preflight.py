"""What can be found wrong with a job at once, before any process starts. Nothing here imports torch."""

from collections.abc import Sequence

from sitefold.data.catalog import preflight
from sitefold.runs.curves import check_wandb
from sitefold.settings.checks import check_site_count
from sitefold.settings.extras import require_extras
from sitefold.settings.job import Job
from sitefold.settings.requirements import check_requirements
from sitefold.settings.schema import PrivateFile, Settings
from sitefold.site.devices import Placement, place_here


def plan_sites(
    job: Job, sites: Sequence[str], private: PrivateFile | None = None, whole_federation: bool = True
) -> dict[str, tuple[Settings, Placement]]:
    """Each site's settings and devices, for sites that share this machine."""
    if whole_federation:
        check_site_count(job.settings, len(sites))
        check_wandb(job.settings.wandb.project)
    everyone, plans = {site: job.site_settings(site, private) for site in sites}, {}
    trains = [settings.train for settings in everyone.values()]
    for slot, (site, settings) in enumerate(everyone.items()):
        require_extras(settings)
        if private:
            check_requirements(job, settings, private)
        if not settings.train.script:
            preflight(settings.data)
        plans[site] = settings, place_here(trains, slot)
    return plans
