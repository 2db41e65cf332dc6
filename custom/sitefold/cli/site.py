"""`site init`, `approve`, `revoke` and `show`: what a site's owner does with its start-up kit."""

import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from sitefold.cli import print_table
from sitefold.cli.arguments import overrides
from sitefold.cli.checking import as_submitted, on_the_budget, what_leaves
from sitefold.config.job import private_file_of
from sitefold.config.reading import as_table, flatten
from sitefold.config.requirements import AllowedPaths, check_requirements, state_folder
from sitefold.data.directories import cache_root
from sitefold.errors import InputError
from sitefold.files import make_private_folder, timestamp
from sitefold.flare.agent import SENT_FILE
from sitefold.flare.approvals import GUARD_FILE, read_approvals, write_approvals
from sitefold.flare.kit import make_safe
from sitefold.runs.folder import read_lines


def init(arguments: Namespace) -> None:
    kit = _kit(arguments.kit)
    make_safe(kit, [str(folder.expanduser().resolve()) for folder in arguments.data_under])
    for folder in (state_folder(kit), cache_root()):
        make_private_folder(folder)
    print(f"Made {kit} safe. If it is running, stop it and start it again.")
    print("No admin can read its files or logs, and only you can open its folder, its state and Sitefold's cache.")
    if (kit / "startup/fed_client.json").exists():
        print("A job with code of its own runs only after `sitefold site approve`.")
    else:
        print("But a job's custom/ runs here unapproved, with your rights, for any admin who has the byoc right.")
    print(_on_paths(kit), "To choose other folders, give --data-under DIR.")
    for folder in arguments.data_under:
        if not folder.expanduser().is_dir():
            print(f"Note: {folder} is no folder on this machine.")


def approve(arguments: Namespace) -> None:
    kit = _kit(arguments.kit)
    private = private_file_of(kit)
    with as_submitted(arguments.job, overrides(arguments), kit, private) as (job, code):
        settings = job.site_settings(kit.name, private, one_host=False)
        data = flatten({"data": {"name": settings.data.name} | as_table(settings).get("data", {})})
        reads = [f"{key} = {value}" for key, value in data.items() if key == "data.path" or not settings.train.script]
        reads += ["Any file that its own code opens."] * bool(code.parts())
        print(f"{job.name} would read:", *reads, sep="\n- ")
        print("\nIt would run, with your rights:", *code.parts() or ["Only the installed Sitefold."], sep="\n- ")
        print("\nThis site would send:", *what_leaves(settings, private, code.parts()), sep="\n- ", end="\n\n")
        try:
            AllowedPaths(kit, job.app, private).check_site(job, kit.name)
            check_requirements(job, settings, private)
        except InputError as error:
            print(f"Approved or not, it is refused with these settings. {error}")
    if not code.parts():
        return print("It needs no approval.")
    print(f"Its hash is {code.hash}. The submitter was told the same, if this is the job that they sent.")
    if sys.stdin and sys.stdin.isatty() and not arguments.yes and input("Approve? [y/N] ").lower() not in ("y", "yes"):
        raise InputError("Not approved.")
    write_approvals(kit, read_approvals(kit) | {code.hash: {"job": job.name, "time": timestamp(), **asdict(code)}})
    return print(f"Approved {code.hash}")


def revoke(arguments: Namespace) -> None:
    approved = read_approvals(kit := _kit(arguments.kit))
    found = [known for known in approved if known.startswith(arguments.hash.lower())]
    if len(found) != 1 or not arguments.hash:
        raise InputError(f"{arguments.hash} is not one approved hash. `sitefold site show {arguments.kit}` lists them.")
    job = approved.pop(found[0])["job"]
    write_approvals(kit, approved)
    print(f"Revoked {found[0]} ({job}). A run that has begun goes on until it ends or you stop the site.")


def show(arguments: Namespace) -> None:
    kit = _kit(arguments.kit)
    print(_on_paths(kit) if (kit / GUARD_FILE).exists() else f"Not safe yet: run `sitefold site init {arguments.kit}`.")
    approved = [f"{known}  {one['time'][:10]}  {one['job']}" for known, one in read_approvals(kit).items()]
    print("\nApproved:", *approved or ["no code"], sep="\n  ")
    runs = {file.parent.name: read_lines(file)[0] for file in state_folder(kit).glob(f"*/{SENT_FILE}")}
    rows = [
        [run, sent[-1]["time"][:16], f"{len(sent):,}", f"{sum(message['bytes'] for message in sent):,}"]
        for run, sent in runs.items()
        if sent
    ]
    print("\nSent:" + "\n  nothing" * (not rows))
    if rows:
        print_table(["run", "last (UTC)", "messages", "bytes"], sorted(rows, key=lambda row: row[1]))
    print(f"\n{on_the_budget(private_file_of(kit).require, kit)}")


def _kit(path: Path) -> Path:
    kit = path.expanduser().resolve()
    if not (kit / "local").is_dir() or (kit / "startup/fed_admin.json").exists():
        raise InputError(f"{path} is no site's or server's start-up kit. Give the folder with startup/ and local/.")
    return kit


def _on_paths(kit: Path) -> str:
    roots = ", ".join(map(str, AllowedPaths(kit, kit, private_file_of(kit)).roots)) or "no folder"
    return f"A job may name files under {roots}; local/sitefold.toml may name any."
