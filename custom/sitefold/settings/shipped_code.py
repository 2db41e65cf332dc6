"""A job with no `custom/` needs no right to bring code, so its settings must not be a way to run any."""

import os

from sitefold.errors import InputError
from sitefold.settings.job import Job


def check_no_code_job(job: Job, site: str | None = None) -> None:
    """Called by a deployed party: the server, or a `site`. Its operator says which installed modules a job may name."""
    if job.code.exists():
        return
    settings = job.site_settings(site) if site else job.settings
    model = settings.model
    named = {"model.name": None if model.name.startswith(("torchvision:", "timm:", "hf:")) else model.name}
    if site:
        named |= {"model.loss": model.loss, "model.metrics": model.metrics, "data.name": settings.data.name}
        named |= {"data.collate": settings.data.collate}
    else:
        named |= {"federation.strategy": settings.federation.strategy}
    allowed = [module.strip() for module in os.environ.get("SITEFOLD_ALLOW_MODULES", "").split(",")]
    for key, reference in named.items():
        module, colon, _ = (reference or "").partition(":")
        if colon and module not in allowed:
            raise InputError(
                f'{key} = "{reference}" names a module, in a job that ships no code. '
                f"To allow it, start {site or 'the server'} with SITEFOLD_ALLOW_MODULES={module}."
            )
