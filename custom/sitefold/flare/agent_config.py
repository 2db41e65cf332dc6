"""What the executor tells its site's agent, through a file that stays at the site."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from sitefold.errors import InputError
from sitefold.files import open_private
from sitefold.flare.allocation import launchers_allocation
from sitefold.flare.filters import check_can_filter
from sitefold.flare.sharing import sees_same_gpus, shares_host
from sitefold.settings.job import Job, load_job, read_private_file
from sitefold.settings.reading import as_table
from sitefold.settings.requirements import check_requirements
from sitefold.settings.schema import Host, PrivateFile, Require, Share, Train
from sitefold.settings.shipped_code import check_no_code_job
from sitefold.site.devices import Placement, place_here
from sitefold.site.group import LOG_NAME
from sitefold.site.spec import LEDGER_FILE, SiteSpec

AGENT_CONFIG_FILE = "sitefold_agent.json"


class AgentConfig(BaseModel):
    site: str
    site_index: int
    site_count: int
    sites: list[str]  # in order; a resumed run may have more than took this job
    app: Path
    bases: list[Path]
    private_file: Path
    folder: Path
    work_folder: Path
    simulated: bool
    in_own_poc: bool
    gpus_assigned_by: str | None
    trains: bool = True  # else one process reads the data, whatever ranks, GPUs and nodes the site has
    filtered: bool = False  # NVFlare's filters see its updates

    def plan(self, log_name: str = LOG_NAME) -> tuple[SiteSpec, Placement]:
        private = _read_if_there(self.private_file)
        job = load_job("", self.app, self.bases)
        if not self.simulated:
            check_no_code_job(job, self.site)
        host = private.host if private else Host()
        one_host, reason = shares_host(host, self._kit(self.site), self.simulated, self.in_own_poc)
        if private and not self.trains:
            private = PrivateFile(data=private.data, share=private.share, require=private.require)
        settings = job.site_settings(self.site, private, one_host)
        if self.trains and (nodes := launchers_allocation()):
            settings = job.site_settings(self.site, nodes.added_to(private, settings.train), one_host)
        if private:
            check_requirements(job, settings, private)
        if self.filtered:
            check_can_filter(settings)
        spec = SiteSpec(
            role="federated",
            site=self.site,
            site_index=self.site_index,
            site_count=self.site_count,
            table=as_table(settings),
            app=self.app,
            folder=self.folder,
            work_folder=self.work_folder,
            kit=None if self.simulated else self._kit(self.site) / "startup",
            site_ledger=self._ledger(private.require if private else Require()),
        )
        if private:
            spec.require, spec.own_hold_out = private.require, "holdout" in private.data.model_fields_set
            spec.share, spec.private_keys = private.share, sorted(private.train.model_fields_set)
            if private.deepspeed.model_fields_set:
                spec.private_keys += ["engine", "precision"]
        elif not self.simulated:
            spec.share = Share()
        if one_host:
            placement, gpus = self._place_among_others(job, settings.train, host)
            choice = f"Shares this machine among {self.site_count} site(s) ({reason}){gpus * bool(placement.gpus)}"
        else:
            placement, choice = place_here([settings.train]), f"Has this machine to itself ({reason})"
        with suppress(OSError), open_private(self.folder / log_name, "a") as log:
            data = f'data.split = "{settings.data.split}"'
            log.write(f"{time.strftime('%F %T')} {self.site}: {choice}: {placement.describe()}; {data}.\n")
        return spec, placement

    def _ledger(self, require: Require) -> Path | None:
        if require.ledger or not (self.simulated or self.in_own_poc):
            return Path(require.ledger) if require.ledger else self.folder.parent / LEDGER_FILE
        # The simulator wipes all of its workspace but the local/ from which it copies each site's.
        beside_the_file = self.private_file.parents[2] / "local" / "ledgers" / self.site / LEDGER_FILE
        return beside_the_file if require.max_epsilon else None

    def _place_among_others(self, job: Job, train: Train, host: Host) -> tuple[Placement, str]:
        if assigner := self.gpus_assigned_by if host.own_gpus is None else host.own_gpus and "host.own_gpus":
            return place_here([train], 0, self.site_count), f", with GPUs of its own ({assigner})"
        known = [site for site in self.sites if site != self.site]
        names = (known + [f"absent site {number}" for number in range(self.site_count)])[: self.site_count - 1]
        names.insert(self.site_index, self.site)
        if host.own_gpus is None:
            names = [name for name in names if name == self.site or sees_same_gpus(self._kit(name))]
        trains = [train if name == self.site else self._train_of(job, name) for name in names]
        return place_here(trains, names.index(self.site), self.site_count), f", and its GPUs among {len(names)}"

    def _train_of(self, job: Job, site: str) -> Train:
        file = self.private_file if self.simulated else self._kit(site) / "local" / self.private_file.name
        try:
            return job.site_settings(site, _read_if_there(file)).train
        except (InputError, OSError):  # that site's own trouble, which it reports itself
            return job.settings.train

    def _kit(self, site: str) -> Path:
        own = self.private_file.parents[1]
        return own if site == self.site else own.parent / site


def _read_if_there(file: Path) -> PrivateFile | None:
    return read_private_file(file) if file.exists() else None
