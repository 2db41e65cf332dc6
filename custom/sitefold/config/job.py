"""A job folder, and the settings that follow from it for each site."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sitefold.config.checks import check_combination, check_site_column
from sitefold.config.declarations import kind_of
from sitefold.config.deepspeed_file import merge_deepspeed_file
from sitefold.config.reading import Table, as_table, nest, overlay, read_toml, shown, validate
from sitefold.config.schema import TABLE_MODELS, FederationSettings, PrivateFile, Settings, SiteSection
from sitefold.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries app/ and jobs/ inside the package; a checkout has them at its root.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]
SETTINGS_FILE = Path("config/job.toml")
PRIVATE_FILE = Path("local/sitefold.toml")  # in a kit
LOCAL_SITE = "local"
_FOR_STATISTICS = {
    "federation": ("sites", "min_sites", "round_timeout", "site_timeout", "start_timeout", "secure_aggregation"),
    "model": ("name", "task", "outputs", "loss", "pretrained"),  # they say what the labels mean and how images are read
}


@dataclass(frozen=True)
class Job:
    """A job's folder and its validated settings."""

    name: str
    app: Path
    settings: Settings
    data_is_here: bool = True  # else data paths are as written, for each site to resolve

    @property
    def code(self) -> Path:
        return self.app / "custom"

    def site_settings(self, site: str, private: PrivateFile | None = None, one_host: bool = True) -> Settings:
        """One site's checked settings: the job's, then its section for this site, then the site's own file."""
        table = self.settings.model_dump(exclude_unset=True, exclude_none=True, exclude={"sites"})
        own = overlay(as_table(self.settings.sites.get(site, SiteSection())), as_table(private) if private else {})
        table = overlay(table, {key: own[key] for key in SiteSection.model_fields if key in own})
        if private and not table.get("train", {}).get("script"):
            table.get("train", {}).pop("args", None)  # a site's file serves all jobs
        train = table.get("train", {})
        if train.get("script") and train.get("ranks", "auto") == "auto" and _is_one_client_api_process(self.code):
            train["ranks"] = 1
        data = table.setdefault("data", {})
        name, own_data = data.get("name", self.settings.data.name), own.get("data", {})
        kind = kind_of(name)
        if "positive" in own_data and not data.get("time"):
            raise InputError(
                f"{site} sets data.positive, which must be one class at all sites. Set it under the job's [data]."
            )
        if not kind.needs_files and private and private.data.path:
            del data["path"], own_data["path"]  # a site's file serves all jobs, the demo too
        if not kind.needs_files and "path" in data:
            raise InputError(f'data.name = "{name}" reads no data.path. For your own images, set data.name = "folder".')
        check_site_column(self.settings, own_data)
        if kind.has_columns and self.settings.model.name in TABLE_MODELS and _leaves_ranks_open(train):
            table["train"] = train | {"ranks": 1}  # so small a model takes longer to share than to compute
        if "path" in own_data and "split" not in own_data and not kind.is_public:
            data["split"] = "none"  # the job's split is for one shared set, not for a site's own files
        if "split" not in data:
            one_copy_for_all = "path" not in own_data and "site" not in data and (one_host or kind.is_public)
            data["split"] = "iid" if one_copy_for_all else "none"
        settings = merge_deepspeed_file(validate(Settings, table, f"The settings of {site}"))
        check_combination(settings, self.code)
        return settings

    def check_sites(self) -> None:
        """Check each site's settings, for a job that will run where the sites' names are not yet known."""
        for site in self.settings.sites or [LOCAL_SITE]:
            self.site_settings(site)

    def outlives_run(self, sites: Sequence[str]) -> bool:
        """Whether a site has something to do after the last task: a script's last lines, or telling other nodes."""
        return any(train.script or train.nodes > 1 for train in (self.site_settings(site).train for site in sites))

    def alone(self) -> "Job":
        """The job as one site runs it with no server."""
        table = as_table(self.settings)
        kept = _only(table, "federation", ("rounds", "patience", "keep_checkpoints", "score_every"))
        return replace(self, settings=Settings.model_validate(table | {"federation": kept | {"sites": 1}, "sites": {}}))


def _leaves_ranks_open(train: Table) -> bool:
    """Whether `train.ranks` is `auto`, and no other key asks for several ranks or hangs on their number."""
    is_tied = any(map(train.get, ("script", "keep_optimizer", "rank_batch_size")))
    return train.get("ranks", "auto") == "auto" and train.get("engine", "ddp") == "ddp" and not is_tied


def _is_one_client_api_process(folder: Path) -> bool:
    """Whether a job's code is for NVFlare's Client API and starts no process group, so that further ranks only harm."""
    code = b"\n".join(file.read_bytes() for file in folder.rglob("*.py") if file.is_file())
    joins_ranks = rb"init_process_group|init_distributed|deepspeed|accelerate|[\"']ddp|DDPStrategy|sitefold\.Session"
    return bool(re.search(rb"nvflare(\.| import )client", code)) and not re.search(joins_ranks, code)


def bundled_jobs() -> list[str]:
    """The names of the jobs that come with Sitefold."""
    return sorted(path.name for path in (BUNDLED / "jobs").iterdir() if (path / "app" / SETTINGS_FILE).exists())


def find_job(reference: str | os.PathLike[str]) -> Path:
    """The folder of a job, given as a path or as a bundled job's name."""
    for folder in (Path(reference).expanduser(), BUNDLED / "jobs" / str(reference).removeprefix("jobs/")):
        if os.path.lexists(folder / "app" / SETTINGS_FILE):
            return folder.resolve()
    names = bundled_jobs()
    guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(Path(reference).name, names, n=1))
    raise InputError(
        f"{reference} is neither a folder with app/{SETTINGS_FILE} nor a bundled job.{guess}\n"
        f"The bundled jobs: {', '.join(names)}."
    )


def open_job(
    reference: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, data_is_here: bool = True
) -> Job:
    """Read a job by its path or name. Without `data_is_here`, data paths are left for each site to resolve."""
    folder = find_job(reference)
    return load_job(folder.name, folder / "app", [folder, Path.cwd()], overrides, data_is_here)


def load_job(
    name: str, app: Path, bases: Sequence[Path], overrides: Mapping[str, Any] | None = None, data_is_here: bool = True
) -> Job:
    """Read the job in an `app` folder. A relative path in its file is looked for in `bases` and beside the file."""
    file = app / SETTINGS_FILE
    table = _read_settings(file, Settings, [*bases, file.parent], data_is_here)
    if not table:
        raise InputError(f"{file} holds no settings. `sitefold new DIR` writes a job to start from.")
    return Job(name, app, with_overrides(table, overrides or {}, [*bases, file.parent], data_is_here), data_is_here)


def with_overrides(
    table: Table, overrides: Mapping[str, Any], bases: Sequence[Path] = (), data_is_here: bool = True
) -> Settings:
    """The settings with `--set`'s values on top. A relative path in those is looked for here, and then in `bases`."""
    if above := nest(overrides):
        validate(Settings, overlay(table, above), "--set")
        _resolve_paths(above, [Path.cwd(), *bases], data_is_here, first_wins=True)
    settings = Settings.model_validate(table := overlay(table, above))
    if not settings.train.script and (name := kind_of(settings.data.name).default_model):
        return Settings.model_validate(overlay({"model": {"name": name}}, table))
    return settings


def read_private_file(file: Path) -> PrivateFile:
    """A site's `local/sitefold.toml`. A relative path in it starts at the kit, or beside the file."""
    local = file.resolve().parent
    return PrivateFile.model_validate(_read_settings(file, PrivateFile, [local.parent, local], data_is_here=True))


def private_file_of(kit: Path) -> PrivateFile:
    """A kit's `local/sitefold.toml`, or the defaults if it has none."""
    return read_private_file(kit / PRIVATE_FILE) if (kit / PRIVATE_FILE).exists() else PrivateFile()


def site_of(job: Job, private_file: Path | None) -> str:
    """The site whose section of the job goes with this file: the one that its kit's folder is named after."""
    kit = private_file.resolve().parents[1].name if private_file else None
    return kit if kit in job.settings.sites else LOCAL_SITE


def _read_settings(file: Path, schema: type[SiteSection], bases: Sequence[Path], data_is_here: bool) -> Table:
    table = read_toml(file)
    validate(schema, table, str(file))
    _resolve_paths(table, bases, data_is_here)
    return table


def _resolve_paths(table: Table, bases: Sequence[Path], data_is_here: bool, first_wins: bool = False) -> None:
    keys = [("model", "checkpoint"), ("deepspeed", "config"), ("require", "ledger")]
    if data_is_here:
        keys += [("data", "path"), ("base", "path")]
    for scope in (table, *table.get("sites", {}).values()):
        for section, key in keys:
            if value := scope.get(section, {}).get(key):
                scope[section][key] = str(_resolved(f"{section}.{key}", value, bases, first_wins))
    if (run := table.get("model", {}).get("checkpoint")) and Path(run).is_dir():  # it stands for its last model
        table["model"]["checkpoint"] = str(_resolved("model.checkpoint", "model.safetensors", [Path(run)], True))
    if (name := table.get("model", {}).get("name", "")).startswith("hf:"):
        folder = _resolved("model.name", name.removeprefix("hf:"), bases, first_wins)
        table["model"]["name"] = f"hf:{folder}" if folder.is_dir() else name  # else it is on the hub


def _resolved(key: str, value: str, bases: Sequence[Path], first_wins: bool) -> Path:
    try:
        candidates = list(dict.fromkeys((base / Path(value).expanduser()).resolve() for base in bases))
        found = [path for path in candidates if path.exists()]
        if not found and key == "data.path" and (root := os.environ.get("SITEFOLD_DATA")):
            found = [path for path in [Path(root, value).expanduser().resolve()] if path.exists()]
    except (OSError, ValueError, RuntimeError) as error:  # too long, a NUL, a loop of links, ~nobody
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"{key} = {shown(value)} is no usable path: {cause}.") from None
    if len(found) > 1 and not first_wins:
        raise InputError(f'{key} = "{value}" could mean {found[0]} or {found[1]}. Write the whole path.')
    return (found or candidates)[0]


def numbered_sites(count: int) -> list[str]:
    """The names of simulated sites."""
    return [f"site-{number}" for number in range(1, count + 1)]


def in_order(sites: Sequence[str]) -> list[str]:
    """Sites in the order that numbers their shares and fixes the sum: site-2 comes before site-10."""
    return sorted(sites, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name))


def with_newcomers(members: list[str], present: Sequence[str], federation: FederationSettings) -> list[str]:
    """A run's sites, and after them as many new ones as `federation.max_sites` has room for."""
    room = max(0, (federation.max_sites or 0) - len(members))
    return members + in_order([site for site in present if site not in members])[:room]


def without_training(job: Job) -> Job:
    """A job cut down to what reading its data needs, so that `sitefold stats` asks for no GPU, engine or checkpoint."""
    table = as_table(job.settings)
    if job.settings.train.script and "name" not in table.get("data", {}):
        raise InputError("This job's train.script reads its own data. For statistics, set data.name and data.path.")
    if job.settings.privacy:
        raise InputError("With [privacy], sites tell no statistics: exact ones would undo the guarantee. Remove it.")
    kept = {section: _only(table, section, keys) for section, keys in _FOR_STATISTICS.items()}
    sites = {site: {"data": own["data"]} for site, own in table.get("sites", {}).items() if "data" in own}
    data = {"seed": job.settings.seed, "data": table.get("data", {}), "sites": sites}
    return replace(job, settings=Settings.model_validate(kept | data | {"train": {"ranks": 1, "device": "cpu"}}))


def _only(table: Table, section: str, keys: Sequence[str]) -> Table:
    return {key: value for key, value in table.get(section, {}).items() if key in keys}
