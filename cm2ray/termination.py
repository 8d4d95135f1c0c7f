"""Handling the signals that end a command, so that it releases its resources."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """On SIGTERM, unwind the block and exit with status 143. An existing handler is kept."""
    if not _is_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def interrupt(*_: object) -> None:
        nonlocal received
        # A repeated signal must not interrupt the cleanup that the first one started.
        if not received:
            received = True
            # Ray's blocking calls propagate this exception type from a signal handler.
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if received:
            raise SystemExit(_SIGTERM_EXIT_STATUS)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def request_stop_on_signal() -> Iterator[threading.Event]:
    """The first SIGINT or SIGTERM only sets the event, so that no output is cut off."""
    is_requested = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ()
    previous_handlers = {number: signal.getsignal(number) for number in numbers}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        is_requested.set()
        restore_handlers()

    for number in numbers:
        signal.signal(number, request_stop)
    try:
        yield is_requested
    finally:
        restore_handlers()


@contextmanager
def defer_sigterm() -> Iterator[None]:
    """Deliver SIGTERM after the block, to the handler that was installed before it."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    if not _is_main_thread() or previous_handler is None:
        yield
        return
    received = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if received.is_set():
            signal.raise_signal(signal.SIGTERM)
