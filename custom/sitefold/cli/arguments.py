"""The commands and their flags."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from sitefold.version import __version__


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="sitefold",
        description="Federated training on NVFlare, with DDP or DeepSpeed inside each site.",
        epilog="Try: sitefold run digits_ddp",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"sitefold {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", title="commands")

    def command(name: str, module: str, summary: str, *shared: str) -> ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        sub.set_defaults(handler=f"{module}:{name.replace('-', '_')}")
        for flag in shared:
            sub.add_argument(flag, **_SHARED[flag])
        return sub

    training = ("job", "--out", "--set", "--resume", "--from-round", "--detach")
    run = command("run", "training", "run a federation", *training, "--sites")
    stats = command("stats", "statistics", "show the sites' data side by side", "job", "--sites", "--out", "--set")
    for federated in (run, stats):
        federated.add_argument(
            "--on",
            default="sim",
            metavar="sim|poc|KIT_DIR",
            help="the simulator (default), a POC, or an admin start-up kit",
        )
    status = command("status", "control", "show a run's round, sites, scores and time left", "run", "--on")
    status.add_argument("--json", action="store_true", help="print it as JSON")
    command("attach", "control", "follow a run, and end with its exit status", "run", "--on")
    command("stop", "control", "end a run so that it can be resumed", "run", "--on")
    command("train", "training", "train one site alone, with no server", *training)
    command(
        "check",
        "checking",
        "check settings, data and devices, with no training",
        "job",
        "--sites",
        "--set",
        "--site-file",
    )

    new = command("new", "jobs", "write a job folder to edit")
    new.add_argument("folder", metavar="DIR", type=Path)
    new.add_argument("--from", dest="job", metavar="JOB", default="starter", help="the job to copy")
    export = command(
        "export", "jobs", "write a job with its settings fixed, for NVFlare's own commands", "job", "--set"
    )
    export.add_argument("folder", metavar="DIR", type=Path)
    export.add_argument("--no-code", action="store_true", help="leave custom/ out, for sites that forbid shipped code")

    saved = ("run", "--best", "--site", "--set")
    command("evaluate", "models", "score a run's model on the test data", *saved)
    predict = command("predict", "models", "apply a run's model to images, a table or texts", *saved)
    predict.add_argument("files", metavar="FILE", type=Path, nargs="+")
    predict.add_argument(
        "--out", metavar="PATH", type=Path, help="a CSV file for a table's rows or for texts, or a folder for masks"
    )
    predict.add_argument(
        "--top", metavar="N", type=_count, default=3, help="classes to show for each file (default: 3)"
    )
    predict.add_argument(
        "--max-new-tokens", metavar="N", type=_count, default=128, help="the longest completion (default: 128)"
    )
    export_model = command("export-model", "models", "write an hf: model out, for peft or transformers", *saved)
    export_model.add_argument("folder", metavar="DIR", type=Path)
    export_model.add_argument("--merge", action="store_true", help="add the adapter into the base, to need no peft")
    report = command("report", "reports", "write a run's report again, or compare runs")
    report.add_argument("runs", metavar="RUN", type=Path, nargs="+")
    report.add_argument(
        "--out", metavar="FILE", type=Path, help="the comparison's page (default: in the last run's folder)"
    )

    join = command("join", "training", "add this machine to a site of several nodes", "job", "--set", "--site-file")
    join.add_argument("--node", metavar="N", type=_count, required=True, help="this machine's number, from 1")
    command("node", "training", "be a further node of a site, when NVFlare's Slurm launcher starts it")
    return parser


def overrides(arguments: Namespace) -> dict[str, Any]:
    from sitefold.settings.reading import parse_assignment

    return dict(map(parse_assignment, arguments.set))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


_SHARED: dict[str, dict[str, Any]] = {
    "job": {"metavar": "JOB", "help": "a job folder, or the name of a bundled job"},
    "run": {"metavar": "RUN", "type": Path, "help": "a run's folder"},
    "--site": {
        "metavar": "NAME",
        "help": "with model.local: this site's own model. At the site, give its folder as RUN.",
    },
    "--sites": {
        "metavar": "N",
        "type": _count,
        "help": "how many sites (default: federation.sites, or all of a deployment)",
    },
    "--out": {"metavar": "DIR", "help": "the run's folder (default: a new one under runs/)"},
    "--set": {
        "metavar": "KEY=VALUE",
        "action": "append",
        "default": [],
        "help": "change a setting, as in train.lr=0.05",
    },
    "--resume": {"action": "store_true", "help": "go on with the run in --out, or with this job's latest under runs/"},
    "--detach": {"action": "store_true", "help": "return once the run has started, and leave it running"},
    "--from-round": {
        "metavar": "N",
        "type": int,
        "help": "with --resume: go on from this kept round, in a new folder beside the run",
    },
    "--on": {"metavar": "KIT_DIR", "type": Path, "help": "the admin kit, if it has moved since the run was submitted"},
    "--best": {"action": "store_true", "help": "use the best round's model, not the final one"},
    "--site-file": {"metavar": "FILE", "type": Path, "help": "this site's local/sitefold.toml"},
}
