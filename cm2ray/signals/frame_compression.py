"""Compressing one square frame: without loss by Zstandard, or as JPEG."""

import io
from compression import zstd

import numpy as np

JPEG_QUALITY = 92

_JPEG_MAGIC = b"\xff\xd8"
_ZSTD_LEVEL = 1


def compress_frame(pixels: np.ndarray, as_jpeg: bool) -> bytes:
    """``pixels`` is uint8 gray or RGB, or uint16 gray. 16-bit frames never become JPEG."""
    if pixels.dtype != np.uint8:
        return zstd.compress(pixels.astype("<u2").tobytes(), _ZSTD_LEVEL)
    if not as_jpeg:
        return zstd.compress(pixels.tobytes(), _ZSTD_LEVEL)
    from PIL import Image

    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", quality=JPEG_QUALITY)
    return content.getvalue()


def is_16_bit_frame(content: bytes, size: int) -> bool:
    if content.startswith(_JPEG_MAGIC):
        return False
    return zstd.get_frame_info(content).decompressed_size == 2 * size**2


def decompress_frame(content: bytes, size: int) -> np.ndarray:
    """uint8 RGB ``(size, size, 3)``, or uint16 ``(size, size)``."""
    if content.startswith(_JPEG_MAGIC):
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(content), formats=["JPEG"]).convert("RGB"))
    values = zstd.decompress(content)
    if is_16_bit_frame(content, size):
        return np.frombuffer(values, "<u2").reshape(size, size)
    pixels = np.frombuffer(values, np.uint8).reshape(size, size, -1)
    return np.dstack([pixels] * 3) if pixels.shape[2] == 1 else pixels
