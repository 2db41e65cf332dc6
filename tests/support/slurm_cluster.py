"""A real Slurm of two nodes on loopback, with its own munge key, ports and accounting, all in one folder.

NVFlare's launcher refuses a Slurm without `sacct`, which is why there is a database.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from sitefold.processes import ProcessTree, reserve_port

PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "slurmdbd", "srun", "sacct", "mariadbd", "mariadb-install-db")
NODES = ("127.0.0.1", "127.0.0.2")  # NVFlare gives the first node's name as its address


@dataclass
class Slurm:
    folder: Path

    @property
    def env(self):
        return {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def ask(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stderr
        return done.stdout.split()

    def jobs(self):
        return self.ask("squeue", "-h", "-o", "%T")

    def let_jobs_start(self, allowed):
        self.ask("scontrol", "update", "PartitionName=all", f"State={'UP' if allowed else 'DOWN'}")

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            logs = "".join(f"\n{log.name}:\n{log.read_text()[-1500:]}" for log in self.folder.glob("*.log"))
            assert time.monotonic() < deadline, logs
            time.sleep(0.2)


@contextmanager
def running_slurm():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}: apt-get install slurm-wlm slurmdbd munge mariadb-server")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    with ExitStack() as stack:
        # Not pytest's folder: a socket's path is short, and munged wants its own open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        ports = [stack.enter_context(reserve_port()).getsockname()[1] for _ in range(5)]
        _configure(folder, *ports)
        slurm, tree = Slurm(folder), stack.enter_context(ProcessTree())

        def start(program, *arguments):
            return tree.start([shutil.which(program, path=PATH), *arguments], folder / f"{program}.log", slurm.env)

        files = (f"--{name}={folder}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file"))
        start("munged", "--foreground", *files)
        database = ["--no-defaults", f"--datadir={folder}/db", "--innodb-log-file-size=8M", "--skip-name-resolve"]
        installing = start(
            "mariadb-install-db", *database, "--skip-test-db", "--auth-root-authentication-method=normal"
        )
        assert installing.wait() == 0, (folder / "mariadb-install-db.log").read_text()
        address = ["--bind-address=127.0.0.1", f"--port={ports[0]}", f"--socket={folder}/db.socket"]
        start("mariadbd", *database, *address, "--user=root", "--innodb-flush-log-at-trx-commit=0")
        slurm.until(lambda: _listens(ports[0]))
        start("slurmdbd", "-D")
        slurm.until(lambda: _listens(ports[1]))
        start("slurmctld", "-D")
        slurm.until(lambda: _listens(ports[2]))
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        slurm.until(lambda: slurm.ask("sinfo", "-h", "-N", "-o", "%t", check=False) == ["idle", "idle"])
        try:
            yield slurm
        finally:  # a job's processes do not inherit the tree's mark
            slurm.ask("scancel", "--me")
            slurm.until(lambda: not slurm.jobs())


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _configure(folder, database, accounting, controller, *nodes):
    common = f"""
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MessageTimeout=60
"""
    files = {
        "munge.key-file": os.urandom(64).hex(),
        "slurmdbd.conf": f"""{common}
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={accounting}
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database}
StorageUser=root
""",
        "slurm.conf": f"""{common}
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdSpoolDir={folder}/spool-%n
StateSaveLocation={folder}/state
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={accounting}
AccountingStoragePass={folder}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={NODES[0]} NodeHostname=localhost NodeAddr=127.0.0.1 Port={nodes[0]} CPUs=2
NodeName={NODES[1]} NodeHostname=localhost NodeAddr=127.0.0.1 Port={nodes[1]} CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
""",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o600)
