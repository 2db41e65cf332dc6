"""Files that were submitted beside a job's app. NVFlare deploys only apps, so these stay in the server's job store.

A second app for the server alone would do only where the sites' names are known, as `@ALL` allows no other app.
The job's process is not given the store, so it is built again here from the server's own configuration.
"""

import tempfile
import zipfile
from pathlib import Path
from typing import Any

from nvflare.apis.fl_constant import SystemComponents, SystemConfigs
from nvflare.apis.storage import DATA, StorageException
from nvflare.fuel.utils.class_utils import instantiate_class
from nvflare.fuel.utils.config_service import ConfigService

from sitefold.errors import InputError


def unpack_submitted(job_id: str, name: Path, folder: Path) -> Path | None:
    """`name` is relative to the job's folder. None if the job has no such file."""
    folder.mkdir(exist_ok=True)
    try:
        manager = _component(SystemComponents.JOB_MANAGER)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            link = f"{scratch}/job.zip"
            _component(manager.job_store_id).get_data_for_download(manager.job_uri(job_id), DATA, link)
            with zipfile.ZipFile(link) as job:
                members = [member for member in job.namelist() if member.partition("/")[2] == name.as_posix()]
                return Path(job.extract(members[0], folder)) if members else None
    except (OSError, KeyError, StorageException, zipfile.BadZipFile) as error:
        raise InputError(
            f"model.checkpoint: the server cannot take {name} from NVFlare's job store ({error}). "
            "Put the file on the server, and give its whole path there."
        ) from None


def _component(name: str) -> Any:
    components = ConfigService.get_section(SystemConfigs.RESOURCES_CONF)["components"]
    config = {component["id"]: component for component in components}[name]
    return instantiate_class(config.get("path") or config["class_path"], config.get("args", {}))
