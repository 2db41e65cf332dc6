"""`require.data_under`: the files of a deployed party that a job may name."""

import os
from dataclasses import dataclass
from pathlib import Path

from sitefold.config.deepspeed_file import DeepSpeedFile
from sitefold.config.job import Job
from sitefold.config.schema import PrivateFile, SiteSection
from sitefold.errors import OutOfBounds

DATA_FOLDER = "data"  # in the kit
_DEEPSPEED_OUTPUTS = ("tensorboard", "wandb", "csv_monitor", "comet")


def state_folder(kit: Path) -> Path:
    """Where a site keeps its runs' logs and states, and its ledger."""
    return (kit / Path(os.environ.get("SITEFOLD_SITE_DIR") or "sitefold").expanduser()).resolve()


@dataclass(frozen=True)
class AllowedPaths:
    kit: Path
    app: Path
    private: PrivateFile

    @property
    def roots(self) -> list[Path]:
        named = self.private.require.data_under
        return [(self.kit / Path(root).expanduser()).resolve() for root in ([DATA_FOLDER] if named is None else named)]

    def allows(self, path: Path, *also: Path) -> bool:
        """A root that holds the kit does not open it. Links and `..` count by where they lead."""
        path, kit = path.expanduser().resolve(), self.kit.resolve()
        if any(path.is_relative_to(self.app.resolve() / part) for part in ("config", "custom")):
            return True
        closed = [(kit / "startup").resolve(), (kit / "local").resolve(), kit / "sitefold", state_folder(kit)]
        roots = [root for root in (*self.roots, *also) if kit in root.parents or not path.is_relative_to(kit)]
        is_closed = any(path.is_relative_to(folder) or folder.is_relative_to(path) for folder in closed)
        return not is_closed and any(path.is_relative_to(root) for root in roots)

    def check(self, key: str, path: str | Path | None, *also: Path) -> None:
        if path and not self.allows(Path(path), *also):
            raise OutOfBounds(
                f"The job's {key} is {path}. A job may name only its own files, and those under require.data_under in "
                f"local/sitefold.toml ({', '.join(map(str, self.roots)) or 'none'}), never the kit's keys or logs."
            )

    def check_site(self, job: Job, site: str) -> None:
        """Before any of these is opened. What the site's own file sets replaces the job's, and may lie anywhere."""
        scopes = (self.private, job.settings.sites.get(site, SiteSection()), job.settings)

        def of_the_job(section: str, key: str) -> str | None:
            own, *theirs = (getattr(getattr(scope, section), key) for scope in scopes)
            return next((value for value in theirs if value is not None), None) if own is None else None

        for section, key in (("data", "path"), ("base", "path"), ("deepspeed", "config")):
            self.check(f"{section}.{key}", of_the_job(section, key))
        if config := of_the_job("deepspeed", "config"):
            file = DeepSpeedFile(config)
            for key in (*(f"{name}.enabled" for name in _DEEPSPEED_OUTPUTS), "flops_profiler.output_file"):
                if file.get(key):
                    raise OutOfBounds(f"The job's DeepSpeed file has {file.says(key)}, to write where it chooses.")
        settings = job.site_settings(site, self.private, one_host=False)
        if (labels := of_the_job("data", "labels")) and (data := settings.data.path):
            self.check("data.labels", Path(data, labels), Path(data))
        if not (settings.base.path or settings.base.from_server):
            self.check("model.name", settings.model.hf_folder)

    def check_server(self, job: Job) -> None:
        settings = job.settings
        for scope in (settings, *settings.sites.values()):
            self.check("deepspeed.config", scope.deepspeed.config)
        if settings.base.path and Path(settings.base.path).is_dir():  # else only the sites have it
            self.check("base.path", settings.base.path)
        else:
            self.check("model.name", settings.model.hf_folder)
