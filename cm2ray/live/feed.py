"""What ``watch`` needs of a feed, which is one sensor's source of frames or samples."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from cm2ray.signals.audio_decoding import SAMPLE_RATE

# A window starts and ends at a block's edge, so blocks are short.
AUDIO_BLOCK_SAMPLES = SAMPLE_RATE // 50

# Tells the user about a feed, in one sentence. It never gets a URL, which may hold a password.
Report = Callable[[str], None]


class Reading(NamedTuple):
    """``content`` is what ``Stream.push`` takes. ``seconds`` is on the feed's own clock.

    ``arrival`` is when its bytes came in, by ``time.monotonic``.
    """

    seconds: float
    arrival: float
    content: Any


class FeedInterruptedError(Exception):
    """The feed has stopped, and reading it again may succeed."""


class Feed(Protocol):
    @property
    def is_live(self) -> bool:
        """Whether it cannot wait for its reader, as a camera cannot. A pipe or a file can."""

    @property
    def is_recording(self) -> bool:
        """Whether all of its data exists already, so that arrival times mean nothing."""

    def iterate_readings(self) -> Iterator[Reading]:
        """Connect and read. The iteration ends if the feed is finished for good."""
