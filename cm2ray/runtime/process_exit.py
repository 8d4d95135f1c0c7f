"""A quick exit for the Ray actors that hold no unsaved state when they end."""

import atexit
import os


def skip_finalization_at_exit() -> None:
    """End this process after Ray has shut its worker down, without running destructors.

    In Ray 2.61, ``~Publisher`` may reply through an event loop that is already destroyed. The
    process then hangs forever with its memory. And unloading torch can take so long that Ray sends
    SIGTERM, which leaves a traceback in the log.
    """
    atexit.register(os._exit, 0)
