"""A clip's sampled content in compressed form, as the clip store and streams hold it."""

import json
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from cm2ray.signals.frame_compression import decompress_frame, is_16_bit_frame


class StoredClip(NamedTuple):
    """Compressed square frames of ``size`` pixels.

    ``seconds`` and ``start`` are the clip's duration and its start in the recording, if it has
    timestamps. The frames come from the clip's middle ``fraction``. ``warning`` is what the user
    should know about the recording.
    """

    frames: list[bytes]
    size: int
    seconds: float | None = None
    start: float | None = None
    fraction: float = 1
    warning: str = ""

    @property
    def is_16_bit(self) -> bool:
        return is_16_bit_frame(self.frames[0], self.size)

    def decode_frames(self) -> list[np.ndarray]:
        """Each frame as uint8 RGB ``(size, size, 3)``, or as uint16 ``(size, size)``."""
        return [decompress_frame(frame, self.size) for frame in self.frames]

    def to_bytes(self) -> bytes:
        frame_lengths = [len(frame) for frame in self.frames]
        header = [frame_lengths, self.size, self.seconds, self.start, self.fraction, self.warning]
        return b"".join([json.dumps(header).encode(), b"\n", *self.frames])

    @classmethod
    def from_bytes(cls, content: bytes) -> StoredClip:
        header_length = content.index(b"\n") + 1
        frame_lengths, *other_fields = json.loads(content[:header_length])
        if header_length + sum(frame_lengths) != len(content):
            raise ValueError("the frames' lengths do not add up to the content's")
        bounds = pairwise(accumulate(frame_lengths, initial=header_length))
        return cls([content[start:end] for start, end in bounds], *other_fields)
