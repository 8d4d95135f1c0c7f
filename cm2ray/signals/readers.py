"""Readers, which give one array for each view of a stored clip."""

import math
import struct
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from cm2ray.errors import CorruptFileError
from cm2ray.signals.checksums import read_checked, write_checked
from cm2ray.signals.preprocess import View, sample_view
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.settings import Augmentation, ClipFormat
from cm2ray.signals.store import ClipStore, get_view_uri
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.video_signal import VideoSignal

_VIEW_HEADER = struct.Struct("<6f")
_MAX_CACHED_BYTES = 2**30


class Reader(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def row_bytes(self) -> int:
        """About how large one clip's array is."""

    def read_view(self, ref: ClipRef, view_index: int = 0) -> np.ndarray:
        """One of the clip's fixed views. View 0 is not augmented, and evaluation uses it."""

    def read_random_view(self, ref: ClipRef, seed: int, draw_index: int) -> np.ndarray:
        """A view for training, which follows from the three arguments alone."""


def _create_rng(ref: ClipRef, seed: int, draw_index: int) -> np.random.Generator:
    return np.random.default_rng([ref.seed, 0, seed, draw_index])


@dataclass(frozen=True)
class ClipReader:
    """A network's inputs from the clip store, with a new augmentation for each random view."""

    store: ClipStore
    augmentation: Augmentation

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.signal.input_shape

    @property
    def dtype(self) -> np.dtype:
        return self.store.signal.input_dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def jpeg_format(self) -> ClipFormat | None:
        """The clips' format, if their frames are JPEG that a training device can decode."""
        signal = self.store.signal
        if isinstance(signal, VideoSignal) and signal.clip.jpeg and signal.value_range is None:
            return signal.clip
        return None

    @property
    def has_fixed_phases(self) -> bool:
        """Whether a phase always gives the same input, because the network does the augmenting."""
        augmentation = self.augmentation
        changes_pixels = augmentation.min_area < 1 or augmentation.brightness or augmentation.flip
        return not (changes_pixels and isinstance(self.store.signal, VideoSignal))

    def read_view(self, ref: ClipRef, view_index: int = 0) -> np.ndarray:
        if view_index == 0:
            return self._read_phase(ref, 0, None)
        return self._read_augmented(ref, np.random.default_rng([ref.seed, view_index]))

    def read_random_view(self, ref: ClipRef, seed: int, draw_index: int) -> np.ndarray:
        return self._read_augmented(ref, _create_rng(ref, seed, draw_index))

    def _read_augmented(self, ref: ClipRef, rng: np.random.Generator) -> np.ndarray:
        phase = int(rng.integers(self.store.signal.phase_count)) if self.augmentation.jitter else 0
        return self._read_phase(ref, phase, rng)

    def _read_phase(self, ref: ClipRef, phase: int, rng: np.random.Generator | None) -> np.ndarray:
        return self._preprocess_clip(self.store.read_clip(ref, phase), rng)

    def _preprocess_clip(self, clip: Any, rng: np.random.Generator | None) -> np.ndarray:
        return self.store.signal.preprocess_clip(clip, self.augmentation, rng)


@dataclass(frozen=True)
class CachingClipReader(ClipReader):
    """Keeps up to 1 GiB of inputs in memory, for a reader that ``has_fixed_phases``."""

    _inputs: dict[tuple[str, int, bool], np.ndarray] = field(default_factory=dict)

    def _read_phase(self, ref: ClipRef, phase: int, rng: np.random.Generator | None) -> np.ndarray:
        key = ref.key, phase, rng is None
        if key in self._inputs:
            return self._inputs[key]
        inputs = super()._read_phase(ref, phase, rng)
        if len(self._inputs) * inputs.nbytes < _MAX_CACHED_BYTES:
            self._inputs[key] = inputs
        return inputs


class JpegReader(ClipReader):
    """The same views, left for the training device to decode and augment.

    A clip is one ``bytes``: the parameters of its view, then the stored clip.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object)

    @property
    def row_bytes(self) -> int:
        assert self.jpeg_format
        return self.jpeg_format.frames * self.jpeg_format.stored_size**2 // 2

    def _preprocess_clip(self, clip: StoredClip, rng: np.random.Generator | None) -> np.ndarray:
        view = sample_view(self.augmentation, rng) if rng else View()
        header = _VIEW_HEADER.pack(*view.get_crop_box(clip.size), view.gain, view.flip)
        return np.array(header + clip.to_bytes(), object)

    @staticmethod
    def parse_row(content: bytes) -> tuple[tuple[float, ...], list[bytes]]:
        """The top, left, height, width, gain and flip of a clip's view, and its JPEG frames."""
        clip = StoredClip.from_bytes(content[_VIEW_HEADER.size :])
        return _VIEW_HEADER.unpack_from(content), clip.frames


@dataclass(frozen=True)
class FeatureStore:
    """The float32 features that a frozen network made from each fixed view of a clip.

    ``shape`` is ``(features,)`` or, for a side modality, ``(steps, features)``. A side's file may
    hold no values, which means that the clip lacks that side. The network runs in bfloat16 for the
    clips in ``bf16_keys``, whose files have other names.
    """

    directory: str
    shape: tuple[int, ...]
    view_count: int = 1
    bf16_keys: frozenset[str] = frozenset()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<f4")

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_view(self, ref: ClipRef, view_index: int = 0) -> np.ndarray:
        return self._read_values(ref, view_index).reshape(-1, *self.shape[1:])

    def read_random_view(self, ref: ClipRef, seed: int, draw_index: int) -> np.ndarray:
        view_index = _create_rng(ref, seed, draw_index).integers(self.view_count)
        return self.read_view(ref, int(view_index))

    def write_view(self, ref: ClipRef, view_index: int, features: np.ndarray) -> None:
        write_checked(self._get_uri(ref, view_index), features.astype(self.dtype).tobytes())

    def count_values(self, ref: ClipRef, view_index: int = 0) -> int | None:
        """The number of stored values, or ``None`` if the file is missing or corrupt."""
        try:
            return len(self._read_values(ref, view_index))
        except CorruptFileError:
            return None

    def _read_values(self, ref: ClipRef, view_index: int) -> np.ndarray:
        return np.frombuffer(read_checked(self._get_uri(ref, view_index)), self.dtype)

    def _get_uri(self, ref: ClipRef, view_index: int) -> str:
        uri = get_view_uri(self.directory, ref, view_index)
        return f"{uri}.bf16" if ref.key in self.bf16_keys else uri
