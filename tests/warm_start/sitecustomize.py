"""Python imports this as it starts. Where the tests ask for it, the program runs in a fork of `server.py`.

This process then stands in for that fork: it passes signals on, and ends as the fork does.
"""

import contextlib
import json
import os
import signal
import socket
import sys

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def _inherited_files():
    found = []
    for number in range(1024):
        with contextlib.suppress(OSError):
            if os.get_inheritable(number):
                found.append(number)
    return found


def _run_in_fork(address):
    files = _inherited_files()
    program = {
        "source": sys.orig_argv[-len(sys.argv)],
        "argv": sys.argv,
        "path": sys.path,
        "cwd": os.getcwd(),  # noqa: PTH109
        "environ": dict(os.environ),
        "files": files,
    }
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(address)
    socket.send_fds(line, [json.dumps(program).encode()], files)
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: line.send(b"%d" % number))
    status = int(line.recv(16) or 1)
    if status < 0:
        if -status in _PASSED_ON:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


# A resource tracker must outlive the signals that end a job, and submitit knows a local job by its pid.
_IS_ITSELF_NEEDED = any(name in str(sys.orig_argv) for name in ("resource_tracker", "submitit.local"))
if os.environ.get("RA_BLOCKS_WARM_START") and not _IS_ITSELF_NEEDED:
    _run_in_fork(os.environ["RA_BLOCKS_WARM_START"])
