"""Checks of compressed packets for the corruption that FFmpeg's decoders conceal silently."""

import zlib
from collections.abc import Callable, Iterator

import av

from cm2ray.signals.h264 import ReferenceGapDetector

# Takes a track's packets in decoding order, and says whether each is corrupt.
type CorruptionCheck = Callable[[av.Packet], bool]

_START_CODE = b"\0\0\1"
# A slice never holds three zero bytes in a row. Failed writes and downloads leave many.
_ZERO_RUN = bytes(8)
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ALL_ONES = 0xFFFFFFFF


def create_corruption_check(codec: av.VideoCodecContext) -> CorruptionCheck:
    match codec.name:
        case "h264":
            return _H264Check(codec.extradata or b"")
        case "hevc":
            return _HevcCheck(codec.extradata or b"")
        case "ffv1":
            return _Ffv1Check()
    return lambda packet: False


def _split_units(content: bytes, length_size: int) -> Iterator[bytes]:
    """The network abstraction layer units of H.264 or HEVC, without their padding.

    MP4 and Matroska put a length of ``length_size`` bytes before each. Others put a start code.
    """
    if not length_size:
        yield from filter(None, (unit.rstrip(b"\0") for unit in content.split(_START_CODE)[1:]))
        return
    end = 0
    while (start := end + length_size) < len(content):
        end = start + int.from_bytes(content[end:start])
        if unit := content[start:end].rstrip(b"\0"):
            yield unit


class _H264Check:
    def __init__(self, extradata: bytes) -> None:
        self._gap_detector = ReferenceGapDetector()
        self._length_size = 0
        parameter_units = _split_units(extradata, 0)
        # The configuration record of ISO/IEC 14496-15 has its first parameter set at byte 8.
        if len(extradata) > 8 and extradata[0] == 1:
            self._length_size = extradata[4] % 4 + 1
            parameter_units = iter([extradata[8:]])
        self._gap_detector.follows_gap(parameter_units, is_keyframe=True)

    def __call__(self, packet: av.Packet) -> bool:
        units = list(_split_units(bytes(packet), self._length_size))
        follows_gap = self._gap_detector.follows_gap(units, packet.is_keyframe)
        return follows_gap or any(_ZERO_RUN in unit for unit in units if 1 <= unit[0] % 32 <= 5)


class _HevcCheck:
    """The decoder itself reports a missing reference frame."""

    def __init__(self, extradata: bytes) -> None:
        has_configuration_record = len(extradata) > 22 and extradata[0] == 1
        self._length_size = extradata[21] % 4 + 1 if has_configuration_record else 0

    def __call__(self, packet: av.Packet) -> bool:
        units = _split_units(bytes(packet), self._length_size)
        return any(_ZERO_RUN in unit for unit in units if unit[0] >> 1 < 32)


class _Ffv1Check:
    """Version 3 may end each slice in a CRC, which makes the packet's remainder 0 (RFC 9043)."""

    def __init__(self) -> None:
        self._has_checksums = False

    def __call__(self, packet: av.Packet) -> bool:
        # zlib has the same polynomial, with the other bit order and an inverted register.
        is_intact = zlib.crc32(bytes(packet).translate(_REVERSED_BITS), _ALL_ONES) == _ALL_ONES
        self._has_checksums |= is_intact
        return self._has_checksums and not is_intact
