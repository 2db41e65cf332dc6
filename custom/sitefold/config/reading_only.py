"""A job cut down to what reading its data needs, so that `sitefold stats` asks for no GPU, engine or checkpoint."""

from dataclasses import replace

from sitefold.config.job import Job
from sitefold.config.reading import as_table
from sitefold.config.schema import Settings
from sitefold.errors import InputError

_KEPT = {
    "federation": ("sites", "min_sites", "round_timeout", "site_timeout", "start_timeout", "secure_aggregation"),
    "model": ("name", "task", "outputs", "loss", "pretrained"),  # they say what the labels mean and how images are read
}


def without_training(job: Job) -> Job:
    table = as_table(job.settings)
    if job.settings.train.script and "name" not in table.get("data", {}):
        raise InputError("This job's train.script reads its own data. For statistics, set data.name and data.path.")
    kept = {section: {k: v for k, v in table.get(section, {}).items() if k in keys} for section, keys in _KEPT.items()}
    sites = {site: {"data": own["data"]} for site, own in table.get("sites", {}).items() if "data" in own}
    data = {"seed": job.settings.seed, "data": table.get("data", {}), "sites": sites}
    if job.settings.privacy:
        raise InputError("With [privacy], sites tell no statistics: exact ones would undo the guarantee. Remove it.")
    return replace(job, settings=Settings.model_validate(kept | data | {"train": {"ranks": 1, "device": "cpu"}}))
