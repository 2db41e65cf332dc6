"""Making a start-up kit safe, and the component that then guards a site's parent process."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tomlkit
from nvflare.apis.app_deployer_spec import AppDeployerSpec
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import AdminCommandNames, FLContextKey, SystemComponents
from nvflare.apis.fl_context import FLContext
from nvflare.apis.workspace import Workspace
from nvflare.app_common.default_component_policy import DEFAULT_CLASS_ALLOW_LIST
from nvflare.fuel.utils.zip_utils import unzip_all_from_bytes
from nvflare.security.security import COMMAND_CATEGORIES

from sitefold.config.job import PRIVATE_FILE, private_file_of
from sitefold.config.reading import read_json_object, read_text
from sitefold.config.requirements import DATA_FOLDER, state_folder
from sitefold.errors import InputError
from sitefold.files import make_private_folder, replacing, write_json
from sitefold.flare.approvals import GUARD_FILE, Code, is_leftover
from sitefold.flare.context import ADMITTED_FILE, POC_RUN_FOLDER
from sitefold.runtime.supervisor import write_to_log
from sitefold.terminal import printable

_OUR_CLASSES = ["sitefold.flare.controller.FederationController", "sitefold.flare.executor.SiteExecutor"]
_CLOSED = [  # the commands that read a party's files, logs or machine, or that configure its logging
    *("shell_commands", "cat", "grep", "head", "ls", "pwd", "tail", "call"),
    *("show_errors", "sys_info", "report_env", "report_resources", "configure_site_log", "configure_job_log"),
]
_COMMANDS = [name for key, name in vars(AdminCommandNames).items() if key.isupper()]
_RIGHTS = sorted({*(COMMAND_CATEGORIES.get(name, name) for name in _COMMANDS), "byoc", "server-predeployed-flwr"})


def make_safe(kit: Path, data_under: list[str] | None = None) -> None:
    """`sitefold site init`: close the commands that read a party, and install the guard on jobs.

    All else in the kit's files stays as its owner wrote it. Nothing is written unless all can be read.
    """
    local, is_site = kit / "local", (kit / "startup/fed_client.json").exists()
    if not (is_site or (kit / "startup/fed_server.json").exists()):
        raise InputError(f"{kit} has no startup/fed_client.json or fed_server.json. Give a kit as it was provisioned.")
    # Both, because `nvflare deploy prepare` keeps only the default one.
    paths = (local / name for name in ("resources.json", "resources.json.default"))
    files = {path: read_json_object(path) for path in paths if path.exists()}
    for path, resources in files.items():
        if any(one.get("id") == SystemComponents.APP_DEPLOYER for one in resources.get("components", ())):
            raise InputError(f"{path} has an app_deployer of its own, where Sitefold's check on jobs goes. Remove it.")
        allowed = resources.get("class_allow_list", DEFAULT_CLASS_ALLOW_LIST)
        resources |= {"class_allow_list": list(dict.fromkeys([*allowed, *_OUR_CLASSES])), "allow_log_streaming": False}
    if not is_site:
        path = local / "resources.json"
        files[path] = _with_private_job_store(files.get(path) or files[local / "resources.json.default"], kit)
    path = local / "authorization.json"
    policy = files[path] = read_json_object(path if path.exists() else local / "authorization.json.default")
    for role, rights in policy.get("permissions", {}).items():
        by_right = rights if isinstance(rights, dict) else dict.fromkeys(_RIGHTS, rights)
        policy["permissions"][role] = by_right | dict.fromkeys(_CLOSED, "none")
    guard = {"id": SystemComponents.APP_DEPLOYER, "path": f"{__name__}.{SiteGuard.__name__}"}
    files[kit / GUARD_FILE] = {"components": [guard] if is_site else []}

    own = kit / PRIVATE_FILE
    if private_file_of(kit).require.data_under is None or data_under:
        document = tomlkit.parse(read_text(own) if own.exists() else "")
        document.setdefault("require", {})["data_under"] = data_under or [DATA_FOLDER]
        with replacing(own.resolve()) as scratch:
            scratch.write_text(tomlkit.dumps(document), "utf-8")
    for path, content in files.items():
        write_json(path.resolve(), content)
    for folder in (kit, kit / DATA_FOLDER):
        make_private_folder(folder)


def _with_private_job_store(resources: dict[str, Any], kit: Path) -> dict[str, Any]:
    """As provisioned, a server keeps jobs and their results in /tmp/nvflare, where every account can read them."""
    inside = json.dumps(str(kit.resolve() / "store")).removesuffix('"')
    return json.loads(json.dumps(resources).replace('"/tmp/nvflare/', f"{inside}/"))


class SiteGuard(FLComponent, AppDeployerSpec):
    """Refuses commands that would read the site, and jobs whose code its owner has not approved."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Refuse the closed commands here too: for configure_job_log, a site does not consult authorization.json."""
        if event_type == EventType.AUTHORIZE_COMMAND_CHECK and fl_ctx.get_prop(FLContextKey.COMMAND_NAME) in _CLOSED:
            fl_ctx.set_prop(FLContextKey.AUTHORIZATION_RESULT, False, sticky=False)
            fl_ctx.set_prop(FLContextKey.AUTHORIZATION_REASON, "not authorized at this site", sticky=False)

    def deploy(
        self,
        workspace: Workspace,
        job_id: str,
        job_meta: dict[str, Any],
        app_name: str,
        app_data: bytes,
        fl_ctx: FLContext,
    ) -> str | None:
        """Deploy an approved job, or return why not. NVFlare has not yet parsed any of its files."""
        deployer = fl_ctx.get_prop(SystemComponents.DEFAULT_APP_DEPLOYER)
        if POC_RUN_FOLDER in os.environ:  # one person owns every site
            return deployer.deploy(workspace, job_id, job_meta, app_name, app_data, fl_ctx)
        with tempfile.TemporaryDirectory() as scratch:
            unzip_all_from_bytes(app_data, scratch)
            kit = Path(workspace.get_root_dir()).resolve()
            try:
                Code.of(Path(scratch), job_meta).require_approval(kit, workspace.site_name)
            except InputError as error:
                make_private_folder(refused := state_folder(kit) / "refused")
                write_to_log(refused, printable(f"Job {job_id} of {job_meta.get('submitter_name')}: {error}"))
                return str(error).replace(scratch, "app").replace(str(kit), "KIT")
        if refusal := deployer.deploy(workspace, job_id, job_meta, app_name, app_data, fl_ctx):
            return refusal
        app = Path(workspace.get_app_dir(job_id))
        for path in sorted(app.rglob("*"), reverse=True):
            if is_leftover(path.relative_to(app)):  # unhashed, and Python would prefer bytecode to the approved source
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        (app.parent / ADMITTED_FILE).touch()
        return None
