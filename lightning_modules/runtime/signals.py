"""Stopping on SIGTERM, on Ctrl-C, and on the signal after which submitit requeues a job."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REQUEUE_SECONDS = 60


def requeue_signals() -> list[int]:
    """The one that submitit has Slurm send before a time limit. There is none outside its jobs."""
    if "SUBMITIT_EXECUTOR" not in os.environ:
        return []
    return [getattr(signal, "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2"))]


def stop_signals() -> list[int]:
    return [signal.SIGINT, signal.SIGTERM, *requeue_signals()]


class Interrupted(BaseException):
    """A signal stopped the job. It is no `Exception`, so that it ends a sweep too."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, lambda n, _: handler(n))
        for number in (stop_signals() if is_main else ())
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
    for number in (signal.SIGINT, *requeue_signals()):
        signal.signal(number, signal.SIG_IGN)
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
    for stop_signal in stop_signals():  # One is enough, and another would break into the cleaning up.
        signal.signal(stop_signal, signal.SIG_IGN)
    raise Interrupted(number)


@contextmanager
def requeueing_once_saved() -> Iterator[None]:
    """Hand the signal back to submitit, whose own handler would have requeued the job without a save."""
    try:
        yield
    except Interrupted as stop:
        if stop.signal_number in requeue_signals():
            signal.raise_signal(stop.signal_number)  # The first task requeues the job, and exits here.
            time.sleep(_REQUEUE_SECONDS)  # If another one ended before that, Slurm would end the job.
        raise
