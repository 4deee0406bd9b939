"""A real Slurm on this machine's loopback address. It has no authentication, so it is for tests alone."""

import contextlib
import getpass
import os
import shutil
import subprocess

from processes import PATIENCE, free_port, wait_for

PROGRAMS = ("slurmctld", "slurmd", "srun", "sbatch", "scontrol", "scancel", "sinfo", "squeue")


def is_possible():
    return all(map(shutil.which, PROGRAMS)) and os.geteuid() == 0


@contextlib.contextmanager
def local_slurm(folder):
    """Gives the environment in which Slurm's commands reach it."""
    settings = {
        "ClusterName": "local",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": getpass.getuser(),
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "KillWait": 2,
        "ReturnToService": 2,
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "NodeName": "localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000",
        "PartitionName": "main Nodes=localhost Default=YES MaxTime=INFINITE State=UP",
    }
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def ask(*command):
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

    with (folder / "log").open("w") as log:
        daemons = [
            subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=folder)
            for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"])
        ]
        try:
            wait_for(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")
            yield env
        finally:
            ask("scancel", "--partition=main")
            with contextlib.suppress(AssertionError):
                wait_for(lambda: not ask("squeue", "--noheader"))
            for daemon in daemons:
                daemon.terminate()
                daemon.wait(PATIENCE)
