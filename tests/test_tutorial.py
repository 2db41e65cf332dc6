"""docs/tutorial.md: its own commands, run on the real data, print what the page shows."""

import os
import re
import shutil
from contextlib import ExitStack

import pytest

from commands import BIN, ROOT, Command, result
from sitefold.processes import reserve_port

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
STEPS = re.findall(r"```sh\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)
PORT = "8002"
# Tests download nothing: this stands for curl, and prints the local copy of processed.NAME.data.
LOCAL_CURL = 'curl() { local name=${2##*processed.}; tail -n +2 "$HEART/${name%.data}.csv"; }\n'


def pattern(line):
    """A regular expression for an excerpt's line. Any decimal matches another, since CPUs round differently."""
    escaped = " +".join(map(re.escape, line.split())).replace("…", ".*")
    return re.sub(r"\d+\\\.\d+", lambda _: r"\d+\.\d+", escaped)


def test_every_step_shows_what_it_prints():
    assert len(STEPS) == PAGE.count("```sh") == PAGE.count("\n## ")


@pytest.mark.lengthy
def test_the_tutorial_goes_from_a_laptop_to_two_provisioned_sites(real_data, tmp_path):
    env = {"HEART": real_data("heart/whole"), "HOME": tmp_path, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    with reserve_port() as port, ExitStack() as running:
        commands = []
        for script, excerpt in STEPS:
            script = LOCAL_CURL + script.replace(PORT, str(port.getsockname()[1]))
            command = Command(shutil.which("bash"), "-euo", "pipefail", "-c", script, cwd=tmp_path, env=env)
            commands.append(running.enter_context(command))
            status = command.process.wait(300)
            assert status == (2 if excerpt.startswith("Error:") else 0), script + command.output
            missing = [line for line in excerpt.splitlines() if not re.search(pattern(line), command.output)]
            assert not missing, script + command.output
        for command in commands:  # the page's last step has ended all that the others started
            command.finish(command.process.returncode)

    simulated, deployed = (result(tmp_path / "runs" / name)["final"] for name in ("laptop", "study"))
    assert (simulated["samples"], deployed["samples"], deployed["sites"]) == (94, 94, ["cleveland", "va"])
    totals = re.findall(r"^all sites +([\d.]+)% +([\d.]+).* ([\d.]+)$", PAGE, re.MULTILINE)
    for final, (accuracy, auc, loss) in zip((simulated, deployed), totals, strict=True):
        assert final["accuracy"] == pytest.approx(float(accuracy) / 100, abs=1.5 / 94)  # one patient may tip over
        assert (final["auc"], final["loss"]) == pytest.approx((float(auc), float(loss)), abs=0.005)
