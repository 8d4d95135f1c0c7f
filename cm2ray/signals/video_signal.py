"""The signal of a camera: 8-bit color or gray frames, or 16-bit gray frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import av
import numpy as np

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.signals import liveness
from cm2ray.signals.durations import read_duration
from cm2ray.signals.frame_packing import FramePacker, pack_clips, select_frames
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.pixels import convert_to_frame, validate_frame
from cm2ray.signals.preprocess import (
    ValueRange,
    describe_bit_depth_mismatch,
    fit_value_range,
    preprocess_frames,
    require_bit_depth,
    sample_view,
)
from cm2ray.signals.recordings import Recording
from cm2ray.signals.settings import Augmentation, ClipFormat, Views
from cm2ray.signals.signal import IdleState, Sampling, SpanClips, StreamWindow
from cm2ray.signals.spans import PHASES, Span
from cm2ray.signals.stored_clip import StoredClip

_STORE_VERSION = 3
_MAX_CHANNELS = 4
_REDUCED_SIZE = 12


@dataclass(frozen=True)
class VideoSignal:
    """A ``Signal``. ``value_range`` is set for a sensor of 16-bit frames, once it is fitted."""

    clip: ClipFormat
    value_range: ValueRange | None = None

    @property
    def kind(self) -> SensorKind:
        return "video"

    @property
    def store_key(self) -> str:
        return storage.compute_digest([_STORE_VERSION, self.clip])

    @property
    def phase_count(self) -> int:
        return len(PHASES)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.clip.frames, self.clip.size, self.clip.size, 3

    @property
    def input_dtype(self) -> np.dtype:
        return np.dtype(np.uint8)

    @property
    def normalization(self) -> ValueRange | None:
        return self.value_range

    def get_metadata_fields(self) -> dict[str, Any]:
        return {"clip": self.clip, "value_range": self.value_range}

    def read_clips(
        self, recording: Recording, spans: set[Span], sampling: Sampling
    ) -> Iterator[SpanClips[StoredClip]]:
        return pack_clips(recording, spans, self.clip, sampling)

    def read_duration(self, recording: Recording) -> float | None:
        return read_duration(recording, "video")

    def parse_clip(self, content: bytes) -> StoredClip:
        return StoredClip.from_bytes(content)

    def convert_array(self, array: np.ndarray, sample_rate: float | None = None) -> StoredClip:
        description = f"the array is {array.dtype} {array.shape}"
        if array.ndim < 3 or not array.size or not _is_frame(array[0]):
            raise UserError(
                f"{description}; give uint8 (T, H, W, 3), or (T, H, W) as uint8 or uint16"
            )
        if array.ndim == 3 and len(array) <= _MAX_CHANNELS and len(array) < self.clip.frames:
            raise UserError(
                f"{description}, which could be one frame as (C, H, W). "
                f"If it is a gray clip of {len(array)} frame(s), give it as (T, H, W, 1)"
            )
        packer = FramePacker(self.clip)
        clip = self._sample_clip(len(array), lambda index: packer(_convert_frame(array[index])))
        return clip._replace(start=0, seconds=len(array) / sample_rate) if sample_rate else clip

    def create_frame_encoder(self, sample_rate: float | None) -> Callable[[Any], bytes]:
        packer = FramePacker(self.clip)

        def encode_frame(frame: np.ndarray | av.VideoFrame) -> bytes:
            content = packer(_convert_frame(frame))
            self.validate_clip(StoredClip([content], self.clip.stored_size))
            return content

        return encode_frame

    def build_clip(self, window: StreamWindow) -> StoredClip:
        return self._sample_clip(len(window.frames), window.frames.__getitem__)

    def fit_normalization(self, clips: Sequence[StoredClip]) -> Self:
        return replace(self, value_range=fit_value_range(clips) if clips[0].is_16_bit else None)

    def with_normalization(self, normalization: Iterable[Any] | None) -> Self:
        return replace(self, value_range=None if normalization is None else tuple(normalization))

    def describe_normalization(self) -> str:
        return "16-bit values from {} to {}".format(*self.value_range) if self.value_range else ""

    def get_encoding(self, clip: StoredClip) -> bool:
        return clip.is_16_bit

    def describe_encoding_mismatch(self, sensor: str, actual: bool, expected: bool) -> str:
        return describe_bit_depth_mismatch(sensor, actual) if actual != expected else ""

    def validate_clip(self, clip: StoredClip) -> None:
        require_bit_depth(clip, self.value_range)

    def describe_anomaly(self, clip: StoredClip) -> str:
        return ""

    def find_idle_state(self, clip: StoredClip) -> IdleState | None:
        return liveness.find_idle_state(clip)

    def preprocess_clip(
        self,
        clip: StoredClip,
        augmentation: Augmentation | None = None,
        rng: np.random.Generator | None = None,
    ) -> np.ndarray:
        view = sample_view(augmentation, rng) if augmentation and rng else None
        return preprocess_frames(clip, self.clip.size, self.value_range, view)

    def build_graph_input(self, clip: StoredClip) -> np.ndarray:
        return np.stack(clip.decode_frames())

    def reduce_inputs(self, inputs: np.ndarray) -> np.ndarray:
        frames = _shrink_frames(inputs, _REDUCED_SIZE)
        return np.mean(frames, axis=3).reshape(len(inputs), -1)

    def draw_inputs(self, inputs: np.ndarray, tile_count: int, tile_size: int) -> np.ndarray:
        indices = np.unique(np.linspace(0, len(inputs) - 1, tile_count).round().astype(int))
        return np.hstack(_shrink_frames(inputs[indices], tile_size))

    def _sample_clip(self, frame_count: int, get_frame: Callable[[int], bytes]) -> StoredClip:
        indices = select_frames(self.clip, Views(), range(frame_count))
        fraction = self.clip.get_sampled_fraction(frame_count)
        return StoredClip(list(map(get_frame, indices)), self.clip.stored_size, fraction=fraction)


def _shrink_frames(frames: np.ndarray, size: int) -> list[np.ndarray]:
    import cv2

    return [cv2.resize(frame, (size, size), interpolation=cv2.INTER_AREA) for frame in frames]


def _convert_frame(frame: np.ndarray | av.VideoFrame) -> av.VideoFrame:
    if isinstance(frame, av.VideoFrame):
        validate_frame(frame)
        return frame
    if not isinstance(frame, np.ndarray):
        raise UserError(f"give a NumPy array, not {type(frame).__name__}")
    if not _is_frame(frame):
        raise UserError(
            f"the frame is {frame.dtype} {frame.shape}; give uint8 (H, W, 3), "
            "or (H, W) as uint8 or uint16"
        )
    return convert_to_frame(frame[..., 0] if frame.shape[2:] == (1,) else frame)


def _is_frame(frame: np.ndarray) -> bool:
    # A width of up to 4 is the channel axis of one frame (H, W, C) that was passed as a clip.
    if frame.ndim < 2 or not frame.size or frame.shape[1] <= _MAX_CHANNELS:
        return False
    return frame.dtype.name in ("uint8", "uint16") and frame.shape[2:] in ((), (1,), (3,))
