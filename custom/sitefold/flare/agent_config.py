"""What the executor tells its site's agent, through a file that stays at the site."""

from pathlib import Path

from pydantic import BaseModel

from sitefold.settings.job import load_job, read_private_file
from sitefold.settings.reading import as_table
from sitefold.settings.schema import Share
from sitefold.settings.shipped_code import check_no_code_job
from sitefold.site.devices import Placement, place, usable_cores, visible_gpus
from sitefold.site.spec import SiteSpec

AGENT_CONFIG_FILE = "sitefold_agent.json"


class AgentConfig(BaseModel):
    site: str
    site_index: int
    site_count: int
    app: Path
    bases: list[Path]
    private_file: Path
    folder: Path
    work_folder: Path
    simulated: bool
    one_host: bool
    own_gpus: bool

    def plan(self) -> tuple[SiteSpec, Placement]:
        private = read_private_file(self.private_file) if self.private_file.exists() else None
        job = load_job("", self.app, self.bases)
        if not self.simulated:
            check_no_code_job(job, self.site)
        settings = job.site_settings(self.site, private, self.one_host)
        spec = SiteSpec(
            role="federated",
            site=self.site,
            site_index=self.site_index,
            site_count=self.site_count,
            table=as_table(settings),
            app=self.app,
            folder=self.folder,
            work_folder=self.work_folder,
        )
        if private:
            spec.share, spec.private_keys = private.share, sorted(private.train.model_fields_set)
            if private.deepspeed.model_fields_set:
                spec.private_keys += ["engine", "precision"]
        elif not self.simulated:
            spec.share = Share()
        slot, sites = (self.site_index, self.site_count) if self.one_host else (0, 1)
        if self.own_gpus:
            return spec, place(settings.train, visible_gpus(), max(1, usable_cores() // sites))
        return spec, place(settings.train, visible_gpus(), usable_cores(), slot, sites)
