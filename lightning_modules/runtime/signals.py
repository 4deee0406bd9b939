"""Stopping on SIGTERM and Ctrl-C."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    """A signal stopped the job. It is no `Exception`, so that it ends a sweep too."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, lambda n, _: handler(n)) for number in (STOP_SIGNALS if is_main else ())
    }
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def is_preemption(number: int) -> bool:
    """Slurm's warning to a submitit job, which is requeued only if it is still alive afterwards."""
    return number == signal.SIGTERM and os.environ.get("SUBMITIT_EXECUTOR") == "slurm"


def leave_stopping_to_parent(_: int) -> None:
    """For a loader's worker: schedulers signal every process, but the run must end its step to save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):

        def watch() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=watch, daemon=True).start()


def interrupt(number: int) -> None:
    if is_preemption(number):
        return
    for stop_signal in STOP_SIGNALS:  # One is enough, and another would break into the cleaning up.
        signal.signal(stop_signal, signal.SIG_IGN)
    raise Interrupted(number)
