"""The code that a job brings or names, its hash, and the list of those that a site's owner has approved."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sitefold.config.job import BUNDLED, SETTINGS_FILE
from sitefold.config.reading import as_table, read_toml, validate
from sitefold.config.schema import Settings
from sitefold.errors import Refused
from sitefold.files import read_json, write_json
from sitefold.runs.job_copy import REQUEST_FILE

APPROVALS_FILE = Path("local/sitefold_approved.json")
GUARD_FILE = Path("local/sitefold__p_resources.json")  # `site init` writes it, and NVFlare's parent process reads it
_SIGNATURES = (".__nvfl_sig.json", ".__nvfl_submitter.crt")  # NVFlare adds them to each folder
_RUNNABLE = re.compile(
    r"^custom/(?!README\.md$)|\.(py[cdo]?|so|sh|pkl|pickle|joblib|pth?|bin|ckpt)$"
    # NVFlare looks for its own configuration in every folder, and that can name code.
    r"|/(config_fed_\w+|fed_client|fed_server|comm_config|client_api_config|\w*resources)\.[^/]*$",
    re.IGNORECASE,
)
_LAUNCHER_COMMAND = re.compile(r'"(image|python_path|entrypoint|additional_node_command(?!": "sitefold node"))"')
_REFERENCE = re.compile(r"[^/\s:]+:")  # how `module:thing` begins
_SITES_ONLY = re.compile(r"script|meta\.json|(sites\..+\.)?data\.collate")
_HUBS = ("torchvision:", "timm:", "hf:")
# Addresses, paths, columns and classes, in which a colon is only text. In every other key it is taken to name code.
_PLAIN_TEXT = re.compile(
    r"train\.rendezvous|model\.checkpoint|data\.(path|labels|classes|positive|missing|categories|target|time|event"
    r"|censored|features|ignore|categorical|differs|group|text|prompt|completion)"
)


@dataclass(frozen=True)
class Code:
    """All of a job that decides which code runs. Its other settings are for `[require]` to judge."""

    files: dict[str, str]  # each one's digest, by its path in the app
    names: dict[str, str]  # the settings that choose code

    @classmethod
    def of(cls, app: Path, meta: dict[str, Any]) -> "Code":
        """Read a job's code from its app folder and its meta.json. Nothing of the job's is imported."""
        paths = (file.relative_to(app) for file in sorted(app.rglob("*")) if file.is_file())
        files = {path.as_posix(): _digest(app / path) for path in paths if _is_hashed(path)}
        names = _named_code(validate(Settings, read_toml(app / SETTINGS_FILE), SETTINGS_FILE.name))
        launch = json.dumps([meta.get("launcher_spec") or {}, meta.get("resource_spec") or {}], sort_keys=True)
        if _LAUNCHER_COMMAND.search(launch):
            names["meta.json"] = launch
        return cls(files, names)

    @property
    def hash(self) -> str:
        return hashlib.sha256(json.dumps([self.files, self.names], sort_keys=True).encode()).hexdigest()

    def parts(self) -> list[str]:
        """What needs approval. Empty for a job that needs only the installed package."""
        stock = {f"config/{file.name}": _digest(file) for file in (BUNDLED / "app/config").glob("*.json")}
        files = [name for name, digest in self.files.items() if _RUNNABLE.search(name) and digest != stock.get(name)]
        return files + [f"{key} = {value}" for key, value in self.names.items()]

    @property
    def may_run_at_server(self) -> bool:
        """Whether the settings name any code but that which only sites run."""
        return any(not _SITES_ONLY.fullmatch(key) for key in self.names)

    def require_approval(self, kit: Path, party: str) -> None:
        """Refuse code that is not approved. A job may name less of it than was, as under `sitefold stats`."""
        parts = self.parts()
        same_files = (one for one in read_approvals(kit).values() if one["files"] == self.files)
        if parts and not any(self.names.items() <= one["names"].items() for one in same_files):
            shown = ", ".join(parts if len(parts) <= 5 else [*parts[:5], "..."])
            raise Refused(
                f"{party} has not approved this job's code ({shown}), whose hash is {self.hash}. Give the job's "
                f"folder to the owner of {party}, and ask them to run `sitefold site approve KIT JOB`."
            )


def _is_hashed(path: Path) -> bool:
    return not (is_leftover(path) or path in (SETTINGS_FILE, REQUEST_FILE) or path.name in _SIGNATURES)


def is_leftover(path: Path) -> bool:
    """Whether a path in an app is no part of the job. NVFlare's own commands bring it along, and a site removes it."""
    is_outside = path.parts[0] not in ("config", "custom", *_SIGNATURES)
    return is_outside or (path != REQUEST_FILE and bool({"__pycache__", REQUEST_FILE.name} & set(path.parts)))


def read_approvals(kit: Path) -> dict[str, dict[str, Any]]:
    """The code that a kit's owner has approved, by its hash."""
    return read_json(kit / APPROVALS_FILE, 1)["approved"] if (kit / APPROVALS_FILE).exists() else {}


def write_approvals(kit: Path, approved: dict[str, dict[str, Any]]) -> None:
    """Replace a kit's list of approved code."""
    write_json(kit / APPROVALS_FILE, {"format": 1, "approved": approved})


def _digest(file: Path) -> str:
    content = file.read_bytes()
    if file.suffix == ".json":  # `nvflare job submit` lays these out anew
        with suppress(ValueError, RecursionError):
            content = json.dumps(json.loads(content)).encode()
    return hashlib.sha256(content).hexdigest()


def _named_code(settings: Settings) -> dict[str, str]:
    """Each `module:thing` in the settings, by its key, and the scripts with their arguments."""
    table = as_table(settings)
    scopes = {"": table} | {f"sites.{site}.": own for site, own in table.pop("sites", {}).items()}
    named: dict[str, str] = {}
    commands = {}
    for prefix, scope in scopes.items():
        train = scope.get("train", {})
        if command := {key: train.pop(key) for key in ("script", "args") if key in train}:
            commands[f"{prefix}train"] = command
        named |= {prefix + key: value for key, value in _references(scope, "")}
    if commands:  # one name for all, so that no site's arguments can be left out
        named["script"] = json.dumps(commands, sort_keys=True)
    return named


def _references(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if _PLAIN_TEXT.fullmatch(key) or (key == "model.name" and value.startswith(_HUBS)):
        return
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _references(inner, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, str) and _REFERENCE.match(value):
        yield key, value
