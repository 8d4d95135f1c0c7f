"""Calling a function at intervals, in a thread, for the duration of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def poll_in_background(
    function: Callable[[], None],
    interval_seconds: float,
    ignored_error: type[Exception],
    exit_timeout_seconds: float | None = None,
) -> Iterator[None]:
    """Leaving the block waits up to ``exit_timeout_seconds`` for a call that is in progress."""
    finished = threading.Event()

    def poll() -> None:
        while not finished.wait(interval_seconds):
            with suppress(ignored_error):
                function()

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield
    finally:
        finished.set()
        poller.join(exit_timeout_seconds)
