"""Finding lost reference frames in H.264, which the decoder replaces without reporting it.

Each slice header has ``frame_num``, which increases by one after each reference frame. The syntax
is in sections 7.3.2.1 and 7.3.3 of ITU-T H.264.
"""

from collections.abc import Iterable
from typing import NamedTuple

_SLICE = 1
_IDR_SLICE = 5
_SEQUENCE_PARAMETERS = 7
_PROFILES_WITH_CHROMA_FORMAT = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
_MAX_SLICE_HEADER_BYTES = 16
_MAX_PARAMETER_BYTES = 1024


class _BitReader:
    """Reading past the end raises ``ValueError``."""

    def __init__(self, content: bytes) -> None:
        payload = content.replace(b"\0\0\3", b"\0\0")
        self._value = int.from_bytes(payload)
        self._remaining_count = 8 * len(payload)

    def read_bits(self, count: int) -> int:
        self._remaining_count -= count
        bits, self._value = divmod(self._value, 1 << self._remaining_count)
        return bits

    def read_unsigned(self) -> int:
        """An Exp-Golomb code."""
        zero_count = self._remaining_count - self._value.bit_length()
        return self.read_bits(2 * zero_count + 1) - 1

    def read_signed(self) -> int:
        code = self.read_unsigned()
        return (code + 1) // 2 if code % 2 else -code // 2


class _SequenceParameters(NamedTuple):
    color_plane_bits: int
    frame_number_bits: int
    allows_gaps: bool


def _skip_scaling_list(reader: _BitReader, length: int) -> None:
    scale = 8
    for _ in range(length):
        scale = (scale + reader.read_signed()) % 256
        if not scale:
            return


def _parse_sequence_parameters(reader: _BitReader) -> _SequenceParameters:
    profile = reader.read_bits(8)
    reader.read_bits(16)  # constraint flags, level_idc
    reader.read_unsigned()  # seq_parameter_set_id
    has_color_planes = False
    if profile in _PROFILES_WITH_CHROMA_FORMAT:
        is_444 = reader.read_unsigned() == 3
        if is_444:
            has_color_planes = bool(reader.read_bits(1))
        reader.read_unsigned()  # bit_depth_luma_minus8
        reader.read_unsigned()  # bit_depth_chroma_minus8
        reader.read_bits(1)  # qpprime_y_zero_transform_bypass_flag
        if reader.read_bits(1):
            for index in range(12 if is_444 else 8):
                if reader.read_bits(1):
                    _skip_scaling_list(reader, 16 if index < 6 else 64)
    frame_number_bits = reader.read_unsigned() + 4
    order_count_type = reader.read_unsigned()
    if order_count_type == 0:
        reader.read_unsigned()  # log2_max_pic_order_cnt_lsb_minus4
    elif order_count_type == 1:
        reader.read_bits(1)  # delta_pic_order_always_zero_flag
        reader.read_signed()  # offset_for_non_ref_pic
        reader.read_signed()  # offset_for_top_to_bottom_field
        for _ in range(reader.read_unsigned()):
            reader.read_signed()  # offset_for_ref_frame
    reader.read_unsigned()  # max_num_ref_frames
    allows_gaps = bool(reader.read_bits(1))
    return _SequenceParameters(2 * has_color_planes, frame_number_bits, allows_gaps)


class ReferenceGapDetector:
    """Takes the units of a stream's packets in decoding order."""

    def __init__(self) -> None:
        self._parameters: _SequenceParameters | None = None
        self._reference_number: int | None = None
        self._follows_keyframe = False

    def follows_gap(self, units: Iterable[bytes], is_keyframe: bool) -> bool:
        """Whether a reference frame is missing before this packet."""
        for unit in units:
            frame_number = self._parse_unit(unit)
            if frame_number is not None:
                is_reference = bool(unit[0] >> 5)
                return self._advance(frame_number, is_reference, is_keyframe)
        return False

    def _parse_unit(self, unit: bytes) -> int | None:
        """Return the ``frame_num`` of a slice. The decoder reports units that cannot be parsed."""
        unit_type = unit[0] % 32
        try:
            if unit_type == _SEQUENCE_PARAMETERS:
                reader = _BitReader(unit[1:_MAX_PARAMETER_BYTES])
                self._parameters = _parse_sequence_parameters(reader)
            elif unit_type in (_SLICE, _IDR_SLICE) and self._parameters:
                reader = _BitReader(unit[1:_MAX_SLICE_HEADER_BYTES])
                reader.read_unsigned()  # first_mb_in_slice
                reader.read_unsigned()  # slice_type
                reader.read_unsigned()  # pic_parameter_set_id
                reader.read_bits(self._parameters.color_plane_bits)
                return reader.read_bits(self._parameters.frame_number_bits)
        except ValueError:
            self._reference_number = None
        return None

    def _advance(self, frame_number: int, is_reference: bool, is_keyframe: bool) -> bool:
        assert self._parameters
        previous = self._reference_number
        # A keyframe that is no IDR frame may reset the count, so that the next number is 1.
        may_restart = is_keyframe or (self._follows_keyframe and frame_number == 1)
        if is_reference:
            self._reference_number = frame_number
            self._follows_keyframe = is_keyframe
        if previous is None or may_restart or self._parameters.allows_gaps:
            return False
        return (frame_number - previous) % 2**self._parameters.frame_number_bits > 1
