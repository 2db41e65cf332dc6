"""Kills and hangs at seeded random, in a real POC, and a count of those that the run survives.

A fault is survived when the run goes on, by itself or after `--resume`, and leaves no process behind. At the end the
model must have the bits of a replay in memory in which each site misses just the rounds that it missed here.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from commands import Command, assert_same_bits, flags, metrics, rounds_done
from in_memory import QUICK, federate

SITES = ["site-1", "site-2"]
SETTINGS = QUICK | {
    "train.steps": 20,
    "train.lr": 0.01,
    "train.keep_optimizer": True,
    "federation.compression": "int8",
    "federation.min_sites": 1,
    "federation.round_timeout": 20,
    "federation.site_timeout": 15,
}
RANK, AGENT, SITE_JOB, SERVER_JOB = "sitefold.rank", "sitefold.flare.agent", "worker_process", "runner_process"
# What is hit, whether only at one site, and how. A frozen process is thawed after the seconds given.
FAULTS: dict[str, tuple[str, bool, str | int]] = {
    "rank killed": (RANK, True, "kill"),
    "rank hung": (RANK, True, "hang"),
    "site's agent killed": (AGENT, True, "kill"),
    "site's job process killed": (SITE_JOB, True, "kill"),
    "whole site frozen for 25 s": ("", True, 25),
    "server frozen for 8 s": (SERVER_JOB, False, 8),
    "server's job process killed": (SERVER_JOB, False, "kill"),
    "everything killed": ("", False, "kill"),
}


class Campaign:
    def __init__(self, folder: Path) -> None:
        self.folder, self.run = folder, folder / "run"
        self.command = self._start(rounds=1_000_000)

    def _start(self, rounds: int) -> Command:
        arguments = ["run", "digits_ddp", "--on", "poc", "--out", "run", *["--resume"] * self.run.exists()]
        return Command("sitefold", *arguments, *flags(SETTINGS | {"federation.rounds": rounds}), cwd=self.folder)

    def resume(self, rounds: int = 1_000_000) -> None:
        if self.command.process.poll() is None:
            self.command.process.terminate()
        self.command.finish(status=None)
        self.command = self._start(rounds)

    def goes_on(self, everyone: bool, seconds: float = 150) -> bool:
        """True once a later round has counted, with every site if that is asked. False if the command ends."""
        after, deadline = rounds_done(self.run) + 1, time.monotonic() + seconds
        while self.command.process.poll() is None and time.monotonic() < deadline:
            latest = metrics(self.run)[-1:]
            if latest and latest[0]["round"] > after and not (everyone and latest[0]["missed"]):
                return True
            time.sleep(0.5)
        return False

    def strike(self, fault: str, site: str) -> None:
        target, at_one_site, how = FAULTS[fault]
        victims = self.command.processes(target)
        if at_one_site:
            (parent,) = [p for p in self.command.processes("client_train") if f"uid={site}" in p.info["cmdline"]]
            victims = [process for process in victims if process in (parent, *parent.children(recursive=True))]
        if not victims:
            raise RuntimeError(f"Nothing to hit for: {fault}")
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill() if how == "kill" else process.suspend()
        if isinstance(how, int):
            time.sleep(how)
            for process in victims:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def outcome(self, fault: str) -> str:
        # NVFlare never starts a site's job process again, so that site is away until the run is resumed.
        site_is_gone = FAULTS[fault][0] == SITE_JOB
        if self.goes_on(everyone=not site_is_gone):
            if site_is_gone:
                self.resume()
                return "by itself, without that site" if self.goes_on(everyone=True) else "NOT SURVIVED"
            return "by itself"
        stuck = self.command.process.poll() is None
        self.resume()
        return "after --resume" if self.goes_on(everyone=True) and not stuck else "NOT SURVIVED"

    def finish_and_compare(self) -> int:
        self.command.process.terminate()
        self.command.process.wait()
        rounds = rounds_done(self.run) + 2
        self.resume(rounds)
        self.command.finish()
        records = metrics(self.run)
        assert [record["round"] for record in records] == list(range(1, rounds + 1)), "a gap or a repeat in the metrics"
        missed = {(site, record["round"]) for record in records for site in record["missed"]}
        replay = federate(
            self.folder / "replay",
            SETTINGS | {"federation.rounds": rounds},
            absent=lambda site, task: task.kind == "train" and (site, task.round) in missed,
        )
        assert_same_bits(self.run, replay)
        return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder to work in and leave")
    arguments = parser.parse_args()
    rng, outcomes = random.Random(arguments.seed), Counter[tuple[str, str]]()
    plan = [list(FAULTS)[number % len(FAULTS)] for number in range(arguments.faults)]
    rng.shuffle(plan)
    with tempfile.TemporaryDirectory() as scratch:
        campaign = Campaign(arguments.keep or Path(scratch))
        try:
            assert campaign.goes_on(everyone=True), campaign.command.output
            for fault in plan:
                time.sleep(rng.random())
                campaign.strike(fault, rng.choice(SITES))
                outcomes[fault, outcome := campaign.outcome(fault)] += 1
                print(f"{fault}: {outcome} (round {rounds_done(campaign.run)})", flush=True)
            rounds = campaign.finish_and_compare()
        finally:
            campaign.command.kill_all()
    survived = sum(count for (_, outcome), count in outcomes.items() if outcome != "NOT SURVIVED")
    print(f"\n{survived} of {len(plan)} survived. After {rounds} rounds the model has the replay's bits.")
    for (fault, outcome), count in sorted(outcomes.items()):
        print(f"{count:3}  {fault}: {outcome}")
    sys.exit(survived != len(plan))


if __name__ == "__main__":
    main()
