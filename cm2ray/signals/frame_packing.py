"""Sampling a video clip's frames, and compressing them into a ``StoredClip``."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from cm2ray.signals.clip_reading import read_clips
from cm2ray.signals.frame_compression import compress_frame, decompress_frame, is_16_bit_frame
from cm2ray.signals.pixels import Orientation, extract_readings
from cm2ray.signals.recordings import Recording
from cm2ray.signals.settings import ClipFormat, Views
from cm2ray.signals.signal import Jitter, Sampling, SpanClips
from cm2ray.signals.spans import (
    PHASES,
    Span,
    UnreadableClipError,
    sample_frames,
    select_middle,
    spread_views,
)
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.tone_mapping import is_hdr, map_tones

_CENTER = 0.5
_CROP_POSITIONS = (_CENTER, 0, 1)
_ENLARGEMENT = 1.1


class FramePacker:
    """Turns a decoded frame into a stored one: upright, square and compressed.

    16-bit frames keep their values. They are resized by picking pixels, so that 0 still means no
    reading.

    ``crop_position`` moves the square from the center to one end of the frame, 0 or 1. If the
    square covers the entire frame, the frame is enlarged first.
    """

    def __init__(self, clip_format: ClipFormat, crop_position: float = _CENTER) -> None:
        self._format = clip_format
        self._crop_position = crop_position
        self._reformatter = VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> bytes:
        size = self._format.stored_size
        shape = self._get_resized_shape(frame)
        readings = extract_readings(frame)
        pixels = self._resize(frame, *shape) if readings is None else _pick_pixels(readings, shape)
        top, left = (int((length - size) * self._crop_position) for length in pixels.shape[:2])
        pixels = pixels[top : top + size, left : left + size]
        pixels = Orientation.from_frame(frame).orient_pixels(pixels)
        return compress_frame(pixels, self._format.jpeg)

    def _get_resized_shape(self, frame: av.VideoFrame) -> tuple[int, int]:
        size = self._format.stored_size
        if self._format.framing == "centre":
            scale = size / min(frame.width, frame.height)
            return round(frame.height * scale), round(frame.width * scale)
        if self._crop_position != _CENTER:
            size = round(size * _ENLARGEMENT)
        return size, size

    def _resize(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        """The frame as uint8 gray or RGB."""
        if is_hdr(frame):
            return map_tones(self._reformat(frame, height, width, "rgb48le"), frame)
        if frame.format.name.startswith("gray"):
            return self._reformat(frame, height, width, "gray")
        if self._format.jpeg:
            # The scaler rounds BGR differently, and the scores of format 1 depend on that.
            return self._reformat(frame, height, width, "bgr24")[..., ::-1]
        return self._reformat(frame, height, width, "rgb24")

    def _reformat(
        self, frame: av.VideoFrame, height: int, width: int, pixel_format: str
    ) -> np.ndarray:
        return self._reformatter.reformat(
            frame, width, height, pixel_format, interpolation="AREA", threads=1
        ).to_ndarray()


def _pick_pixels(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    for axis, length in enumerate(shape):
        centers = (2 * np.arange(length) + 1) * pixels.shape[axis] // (2 * length)
        pixels = pixels.take(centers, axis)
    return pixels


def _unify_bit_depth(frames: list[bytes], clip_format: ClipFormat) -> list[bytes]:
    """A black or white frame of a 16-bit color clip has equal channels, but it is not depth."""
    size = clip_format.stored_size
    if len({is_16_bit_frame(content, size) for content in frames}) == 1:
        return frames
    unified_frames = []
    for content in frames:
        if is_16_bit_frame(content, size):
            readings = decompress_frame(content, size)
            if np.ptp(readings):
                raise UnreadableClipError("it mixes 8-bit and 16-bit frames")
            content = compress_frame((readings >> 8).astype(np.uint8), clip_format.jpeg)
        unified_frames.append(content)
    return unified_frames


def select_frames(clip_format: ClipFormat, sampling: Sampling, frames: range) -> list[int]:
    """The frame indices of each of a clip's samples in turn."""
    fraction = clip_format.get_sampled_fraction(len(frames))
    if isinstance(sampling, Views):
        return spread_views(frames, clip_format.frames, fraction, sampling.temporal)
    middle = select_middle(frames, fraction)
    return [index for phase in PHASES for index in sample_frames(middle, clip_format.frames, phase)]


def pack_clips(
    recording: Recording, spans: set[Span], clip_format: ClipFormat, sampling: Sampling = Views()
) -> Iterator[SpanClips[StoredClip]]:
    """Each span's samples, the most central first. A single view equals the first phase."""
    crop_count = 1 if isinstance(sampling, Jitter) else sampling.spatial
    packers = [FramePacker(clip_format, position) for position in _CROP_POSITIONS[:crop_count]]

    def pack_crops(frame: av.VideoFrame) -> Sequence[bytes]:
        return [packer(frame) for packer in packers]

    select = partial(select_frames, clip_format, sampling)
    for span, decoded in read_clips(recording, spans, select, pack_crops):
        if isinstance(decoded, UnreadableClipError):
            yield span, decoded
            continue
        frames = [frame for crop in zip(*decoded.frames, strict=True) for frame in crop]
        try:
            frames = _unify_bit_depth(frames, clip_format)
        except UnreadableClipError as error:
            yield span, error
            continue
        fraction = clip_format.get_sampled_fraction(decoded.num_frames)
        template = StoredClip(
            [], clip_format.stored_size, decoded.seconds, decoded.start, fraction, decoded.warning
        )
        samples = batched(frames, clip_format.frames, strict=True)
        yield span, [template._replace(frames=list(sample)) for sample in samples]
