"""A clip of a time series or of audio at a fixed length, as the clip store and streams hold it."""

import json
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cm2ray.signals.series import Channel

_DTYPE = np.dtype("<f4")


@lru_cache(maxsize=64)
def _parse_channels(line: bytes) -> tuple[Channel, ...]:
    """Training reads the same line for every clip, and parsing it takes longer than the rest."""
    return tuple(map(Channel._make, json.loads(line)))


class StoredSeries(NamedTuple):
    """``values`` is ``(steps, 2, channels)``: the mean and the standard deviation in each step.

    A channel without any reading is NaN. ``coverage`` is the fraction of the clip that lies
    outside gaps. The other fields are those of ``Series``.
    """

    values: np.ndarray
    channels: tuple[Channel, ...]
    coverage: float = 1
    seconds: float | None = None
    start: float | None = None
    warning: str = ""

    def to_bytes(self) -> bytes:
        values, channels, *other_fields = self
        lines = [json.dumps(line).encode() for line in (channels, [values.shape, *other_fields])]
        return b"\n".join([*lines, values.astype(_DTYPE).tobytes()])

    @classmethod
    def from_bytes(cls, content: bytes) -> StoredSeries:
        channel_line, header, data = content.split(b"\n", 2)
        shape, *other_fields = json.loads(header)
        values = np.frombuffer(data, _DTYPE).reshape(shape)
        return cls(values, _parse_channels(channel_line), *other_fields)
