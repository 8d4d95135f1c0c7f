"""How a decoded frame is displayed: its limits, its orientation and its bit depth."""

from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from cm2ray.signals.spans import UnreadableClipError

MAX_FRAME_SIZE = 8192

_MAX_READING = 2**16 - 1
_MILLIMETERS_PER_METER = 1000
# The matrix coefficients of ITU-T H.273 that FFmpeg's scaler cannot convert. The first two are
# read as their closest equivalents: a reserved value, and BT.2020 with constant luminance.
_EQUIVALENT_COLORSPACES = {3: 2, 10: 9}
_SUPPORTED_COLORSPACES = {0, 1, 2, 4, 5, 6, 7, 9}


class Orientation(NamedTuple):
    """What turns stored pixels into displayed ones. The transposition comes first."""

    transpose: bool = False
    flip_horizontally: bool = False
    flip_vertically: bool = False

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Orientation:
        """FFmpeg gives a container's rotation and an image's EXIF orientation as one matrix."""
        # frame.side_data would make a reference cycle, which keeps the frame's pixels in memory.
        side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        if side_data is None:
            return cls()
        # The matrix moves the pixel (x, y) to (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(side_data, np.int32, 5).tolist()
        if abs(b) > abs(a):
            return cls(True, c < 0, b < 0)
        return cls(False, a < 0, d < 0)

    @classmethod
    def from_exif(cls, value: int) -> Orientation:
        return cls(value in (5, 6, 7, 8), value in (2, 3, 6, 7), value in (3, 4, 7, 8))

    def orient_pixels(self, pixels: np.ndarray) -> np.ndarray:
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        if self.flip_horizontally:
            pixels = pixels[:, ::-1]
        if self.flip_vertically:
            pixels = pixels[::-1]
        return np.ascontiguousarray(pixels)


def validate_frame_size(width: int, height: int) -> None:
    if max(width, height) > MAX_FRAME_SIZE:
        raise UnreadableClipError(
            f"its frames are {width}x{height}; the limit is {MAX_FRAME_SIZE} per dimension"
        )


def validate_frame(frame: av.VideoFrame) -> None:
    """Raise if ``frame`` cannot be converted. Its color space may be replaced by an equivalent."""
    validate_frame_size(frame.width, frame.height)
    if frame.colorspace in _EQUIVALENT_COLORSPACES:
        frame.colorspace = _EQUIVALENT_COLORSPACES[frame.colorspace]
    if frame.colorspace not in _SUPPORTED_COLORSPACES:
        raise UnreadableClipError(
            f"its color matrix (ITU-T H.273 value {frame.colorspace}, as in ICtCp, YCgCo or Dolby "
            "Vision profile 5) is not supported; export it as BT.709, HLG or HDR10"
        )


def is_16_bit_format(pixel_format: av.VideoFormat) -> bool:
    """Whether ``pixel_format`` is gray with more than 8 bits, as depth and raw infrared are."""
    return pixel_format.name.startswith(("gray", "ya")) and pixel_format.components[0].bits > 8


def extract_readings(frame: av.VideoFrame) -> np.ndarray | None:
    """The exact uint16 values of a gray frame of more than 8 bits, and otherwise ``None``.

    Such a frame may repeat its values in three channels, and may have an alpha channel.
    """
    pixel_format = frame.format
    bit_count = pixel_format.components[0].bits
    if bit_count <= 8 or not (pixel_format.is_rgb or is_16_bit_format(pixel_format)):
        return None
    if pixel_format.name.startswith("gray"):
        return convert_to_readings(frame.to_ndarray())
    if pixel_format.is_bayer:
        return None
    # The scaler shifts fewer bits to the top of the 16.
    channels: np.ndarray = frame.to_ndarray(format="rgba64le")
    channels = channels >> max(16 - bit_count, 0)
    return channels[..., 0] if has_equal_channels(channels) else None


def has_equal_channels(pixels: np.ndarray) -> bool:
    """Whether the first three channels of ``(H, W, C)`` are the same."""
    return all(
        np.array_equal(pixels[..., 0], pixels[..., channel], equal_nan=True) for channel in (1, 2)
    )


def convert_to_readings(values: np.ndarray) -> np.ndarray:
    """Gray values as uint16, where 0 means no reading. Floats become whole millimeters."""
    if values.dtype.kind != "f":
        if values.max() > _MAX_READING:
            raise UnreadableClipError(f"its values reach {values.max()}; the limit is 65535")
        return values.clip(0, None).astype(np.uint16)
    values = np.nan_to_num(values.astype(float), posinf=0)
    positive_values = values[values > 0]
    # No depth camera's nearest reading is 65 m away, so such values are millimeters already.
    max_meters = _MAX_READING / _MILLIMETERS_PER_METER
    if positive_values.size and np.quantile(positive_values, 0.01) <= max_meters:
        values = values.clip(0, 2 * max_meters) * _MILLIMETERS_PER_METER
    return np.where(values > _MAX_READING, 0, values.clip(0, None)).round().astype(np.uint16)


def convert_to_frame(pixels: np.ndarray) -> av.VideoFrame:
    """A frame from gray ``(H, W)`` or RGB ``(H, W, 3)`` numbers of any type and byte order."""
    validate_frame_size(pixels.shape[1], pixels.shape[0])
    if pixels.dtype == np.uint8:
        pixel_format = "gray" if pixels.ndim == 2 else "rgb24"
    elif pixels.ndim == 2 or has_equal_channels(pixels):
        pixels = convert_to_readings(pixels if pixels.ndim == 2 else pixels[..., 0])
        pixel_format = "gray16le"
    elif pixels.dtype.name == "uint16":
        pixels = pixels.astype(np.uint16)
        pixel_format = "rgb48le"
    else:
        raise UnreadableClipError(
            f"it has colors as {pixels.dtype.name}; save colors as 8 or 16 bits, or depth as one "
            "channel"
        )
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)
