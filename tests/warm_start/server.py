"""Imports our dependencies once, and forks for each Python process that a test starts.

The imports take several seconds, and the tests start over a hundred processes. Our own packages are not
among them, so each process imports those anew. The server ends when its standard input does.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types

DEPENDENCIES = ("torch", "timm", "lightning", "hydra", "sklearn.datasets", "pyautoattack", "rich.progress")


def import_dependencies():
    gc.disable()
    sys.modules["wandb"] = None  # timm would import it, and the forks would share its temporary folder.
    for name in DEPENDENCIES:
        importlib.import_module(name)
    del sys.modules["wandb"]
    gc.freeze()
    gc.enable()


def serve(listening):
    """Returns only in a fork, with the program that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Finished forks are not waited for.
    with listening:
        while True:
            if sys.stdin in select.select([listening, sys.stdin], [], [])[0]:
                os._exit(0)
            import_dependencies()  # Only now, since many runs of the tests start no process.
            line, _ = listening.accept()
            if os.fork() == 0:
                break
            line.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with line:
        message, files, *_ = socket.recv_fds(line, 2**20, 253)
        if pid := os.fork():
            supervise(pid, line, files)
    return json.loads(message), files


def supervise(pid, line, files):
    """Pass on the stand-in's signals and its death, and send it the program's exit status."""

    def pass_on():
        with contextlib.suppress(OSError):
            while number := line.recv(16):
                os.kill(pid, int(number))
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)

    for file in files:
        os.close(file)
    threading.Thread(target=pass_on, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        line.send(b"%d" % status)
    os._exit(0)


def take_over(program, files):
    """Become what the stand-in was when it started."""
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(program["files"]) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, program["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(program["cwd"])
    os.environ.clear()
    os.environ.update(program["environ"])
    sys.argv, sys.path = program["argv"], program["path"]
    sys.modules["numpy"].random.seed()  # Processes must not agree on a draw merely because they are forks.
    sys.modules["torch"].seed()


def run(source):
    if sys.argv[0] == "-c":
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(source, vars(main))
    elif sys.argv[0] == "-m":
        sys.path.insert(0, os.path.realpath("."))
        runpy.run_module(source, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.realpath(f"{source}/.."))
        runpy.run_path(source, run_name="__main__")


def end(status):
    """As Python ends, but without taking every module apart, which would copy the server's memory."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    program, files = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(program, files)
    try:
        run(program["source"])
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        end(ending.code or 0)
    end(0)
