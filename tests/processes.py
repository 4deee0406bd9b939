"""Starting processes and waiting for them, however busy the machine is."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

RA = str(Path(sys.executable).with_name("ra"))
PATIENCE = 600
"""The seconds after which a process counts as hung."""


def run_process(*command, cwd, check=True, env=None):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | (env or {}),
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)


def processes_in(folder):
    """The live processes that work in `folder`, other than this one."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "cwd").readlink() == folder and int(entry.name) != os.getpid():
                found.append(int(entry.name))
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_torchrun_nodes():
    """The start of the command for each of two nodes, which meet on this machine."""
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [[sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={n}"] for n in (0, 1)]
