"""Finding the model that a user means: a run's, or with `model.local` one site's own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.runs.folder import RunFolder
from sitefold.runs.site_model import read_site_notes
from sitefold.runs.tensor_files import load_notes
from sitefold.settings.job import Job, open_job, with_overrides
from sitefold.settings.moved_data import with_moved_data
from sitefold.settings.reading import validate
from sitefold.settings.schema import Settings


@dataclass(frozen=True)
class SavedModel:
    file: Path
    job: Job
    fingerprint: dict[str, Any]
    first_format: int
    places: dict[str, int]  # the sites to score it at, each with its number in the run
    site_count: int
    run: str
    site_folders: dict[str, Path]  # where each site's state is, if it trained on this machine
    owner: str | None = None  # the site, if it is one site's own


def find_models(path: Path, best: bool, overrides: Mapping[str, Any], site: str | None = None) -> list[SavedModel]:
    """One model, or each site's own. `path` is a run's folder, a site's folder or a site's file."""
    folder = RunFolder(path)
    if path.is_file():
        if best:
            raise InputError(f"--best chooses among a folder's models, and {path} is one file. Leave it out.")
        return [_of_site(path, overrides, site)]
    file = folder.best if best else folder.model
    if folder.result.exists() or not (folder.model.exists() or (path / "state").is_dir()):
        return _of_run(folder, file, overrides, site)
    if not file.exists():
        raise InputError(f"{path} has no {file.name}. A site saves its own model when a run with model.local ends.")
    return [_of_site(file, overrides, site)]


def one_model(path: Path, best: bool, overrides: Mapping[str, Any], site: str | None = None) -> SavedModel:
    saved, *others = find_models(path, best, overrides, site)
    if others:
        sites = ", ".join(str(model.owner) for model in (saved, *others))
        raise InputError(f"With model.local each site has a model of its own. Name one with --site: {sites}.")
    return saved


def _of_site(file: Path, overrides: Mapping[str, Any], site: str | None) -> SavedModel:
    own = read_site_notes(file)
    if site not in (None, own.name):
        raise InputError(f"{file} is the model of {own.name}, not of {site}. Leave --site out.")
    validate(Settings, own.settings, f"The settings in {file}")
    job = Job("", file.parent, with_overrides(own.settings, overrides))
    job = with_moved_data(job, own.fingerprint, file.parent, overrides)
    places, folders = {own.name: own.index}, {own.name: file.parent}
    return SavedModel(file, job, own.fingerprint, own.first_format, places, own.count, own.run, folders, own.name)


def _of_run(folder: RunFolder, file: Path, overrides: Mapping[str, Any], site: str | None) -> list[SavedModel]:
    result = folder.read_result()
    if not file.exists():
        cure = "Finish it with --resume" + (", or give --best" if folder.best.exists() else "")
        raise InputError(f"{folder.path} has no {file.name}: the run is {result['status']}. {cure}.")
    if site and site not in result["sites"]:
        raise InputError(f"--site {site}: this run's sites are {', '.join(result['sites'])}.")
    places = {name: index for index, name in enumerate(result["sites"]) if site in (None, name)}
    if any(facts.get("model") == "own" for facts in result["sites"].values()):
        own = (_of_site(_own_file(folder, file, name, result), overrides, name) for name in places)
        return [replace(model, fingerprint=model.fingerprint | result["fingerprint"]) for model in own]
    job = with_moved_data(open_job(folder.job, overrides), result["fingerprint"], folder.path, overrides)
    folders, first_format = {name: folder.site(name) for name in result["sites"]}, result.get("first_format", 1)
    return [SavedModel(file, job, result["fingerprint"], first_format, places, len(folders), result["id"], folders)]


def _own_file(folder: RunFolder, shared: Path, site: str, result: dict[str, Any]) -> Path:
    file = folder.site(site) / shared.name
    if file.exists() and load_notes(file)["round"] == load_notes(shared)["round"]:
        return file
    lack = f"{shared} lacks the tensors of model.local, and {site}'s own model of that round is not in {file.parent}."
    if shared.name in result["sites"][site].get("saved", ()):
        raise InputError(
            f"{lack} It is at that site, in the folder sitefold/{result['id']} of its kit or under its "
            "SITEFOLD_SITE_DIR: give that folder to this command there."
        )
    raise InputError(f"{lack} A site saves it when the run ends: go on with --resume, or name another with --site.")
