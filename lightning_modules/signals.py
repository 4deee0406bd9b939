"""Stopping on SIGTERM and Ctrl-C."""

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


def interrupt(number: int) -> None:
    for stop_signal in STOP_SIGNALS:  # One is enough, and another would break into the cleaning up.
        signal.signal(stop_signal, signal.SIG_IGN)
    raise Interrupted(number)
