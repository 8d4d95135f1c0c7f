"""Which channels of a time series belong together."""

import re
from functools import lru_cache

from cm2ray.signals.series import Channel

# The indices of a vector's x, y and, if it has one, z.
Vector = tuple[int, ...]

# The axis ends a name (acc_x, ax), stands alone in it (acc_x_raw), or begins it (xacc, x12).
_AXIS_PATTERNS = (
    re.compile(r"(?P<before>.*)(?P<axis>[xyz])(?P<after>)"),
    re.compile(r"(?P<before>.*)(?P<axis>[xyz])(?P<after>\d*_.*|\d+)"),
    re.compile(r"(?P<before>)(?P<axis>[xyz])(?P<after>.*)"),
    # The last axis of an array of points.
    re.compile(r"(?P<before>[\d_]+_)(?P<axis>\d+)(?P<after>)"),
)
_AXIS_SETS = ({"x", "y", "z"}, {"x", "y"}, {"0", "1", "2"}, {"0", "1"})


@lru_cache(maxsize=64)
def find_vectors(channels: tuple[Channel, ...]) -> tuple[Vector, ...]:
    """The channels whose names differ only in an axis, such as ``acc_x``, ``acc_y``, ``acc_z``."""
    vectors: list[Vector] = []
    for pattern in _AXIS_PATTERNS:
        used_indices = {index for vector in vectors for index in vector}
        candidates: dict[tuple[str, str], dict[str, int]] = {}
        for index, channel in enumerate(channels):
            match = pattern.fullmatch(channel.name)
            if match and index not in used_indices:
                candidates.setdefault((match["before"], match["after"]), {})[match["axis"]] = index
        for indices in candidates.values():
            if set(indices) in _AXIS_SETS:
                vectors.append(tuple(indices[axis] for axis in sorted(indices)))
    return tuple(sorted(vectors))


def group_channels(channels: tuple[Channel, ...]) -> list[tuple[int, ...]]:
    """Each vector, and each other channel alone."""
    vectors = find_vectors(channels)
    used_indices = {index for vector in vectors for index in vector}
    scalars = [(index,) for index in range(len(channels)) if index not in used_indices]
    return sorted([*vectors, *scalars])
