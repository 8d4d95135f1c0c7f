"""The interface between one kind of sensor and the rest of the code."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.recordings import Recording
from cm2ray.signals.settings import Augmentation, Views
from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.stored_series import StoredSeries

# The first two are a camera's, the next two a time series', and the last a microphone's.
IdleState = Literal["blank", "frozen", "missing", "constant", "silent"]
AnyStoredClip = StoredClip | StoredSeries

# Another unit shows in more than this fraction of a recording's clips. Fewer may be a rest.
MIN_ANOMALY_FRACTION = 0.8


@dataclass(frozen=True)
class Jitter:
    """Sample a clip ``Signal.phase_count`` times, for training to choose from."""


Sampling = Views | Jitter
type SpanClips[C] = tuple[Span, list[C] | UnreadableClipError]


class StreamWindow(NamedTuple):
    """The encoded frames of a live stream, from ``start`` for ``seconds``."""

    frames: Sequence[Any]
    timestamps: np.ndarray
    start: float
    seconds: float


class Signal[C: AnyStoredClip = Any](Protocol):
    """How one sensor's recordings become a network's inputs. It is frozen and saved with the model.

    Training, evaluation and prediction all go through the same instance.
    """

    @property
    def kind(self) -> SensorKind: ...

    @property
    def store_key(self) -> str:
        """A digest of all that decides the stored clips. The normalization does not."""

    @property
    def phase_count(self) -> int:
        """How many samples of each clip the store keeps."""

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    def input_dtype(self) -> np.dtype: ...

    @property
    def normalization(self) -> Any:
        """The values that ``fit_normalization`` fitted, in a form that JSON can hold."""

    def get_metadata_fields(self) -> dict[str, Any]:
        """The fields under which a model's metadata saves this signal."""

    def read_clips(
        self, recording: Recording, spans: set[Span], sampling: Sampling
    ) -> Iterator[SpanClips[C]]:
        """Read all spans in one pass. Each has a clip for each sample, the most central first."""

    def read_duration(self, recording: Recording) -> float | None:
        """In seconds, or ``None`` without timestamps."""

    def parse_clip(self, content: bytes) -> C:
        """The inverse of a clip's ``to_bytes``."""

    def convert_array(self, array: np.ndarray, sample_rate: float | None = None) -> C:
        """Sample an entire clip that the caller holds in memory."""

    def create_frame_encoder(self, sample_rate: float | None) -> Callable[[Any], Any]:
        """A function that validates and encodes what each push of a live stream holds."""

    def build_clip(self, window: StreamWindow) -> C: ...

    def fit_normalization(self, clips: Sequence[C]) -> Self: ...

    def with_normalization(self, normalization: Any) -> Self: ...

    def describe_normalization(self) -> str: ...

    def get_encoding(self, clip: C) -> Hashable:
        """What a sensor's clips must agree in: the bit depth, or the channels."""

    def describe_encoding_mismatch(self, sensor: str, actual: Any, expected: Any) -> str:
        """Why a clip cannot train beside the sensor's other clips. Empty if it can."""

    def validate_clip(self, clip: C) -> None:
        """Raise ``UserError`` if ``clip`` is not encoded like the training clips."""

    def describe_anomaly(self, clip: C) -> str:
        """A warning, if a valid clip's values may be in another unit."""

    def find_idle_state(self, clip: C) -> IdleState | None: ...

    def preprocess_clip(
        self,
        clip: C,
        augmentation: Augmentation | None = None,
        rng: np.random.Generator | None = None,
    ) -> np.ndarray:
        """An array of ``input_shape``. With both optional arguments, it may be augmented."""

    def build_graph_input(self, clip: C) -> np.ndarray:
        """The clip as an exported graph takes it. The graph does the rest of the preprocessing."""

    def reduce_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """A result of ``preprocess_clip`` as ``(steps, a few features)`` on a common scale."""

    def draw_inputs(self, inputs: np.ndarray, tile_count: int, tile_size: int) -> np.ndarray:
        """A result of ``preprocess_clip`` as one row of up to ``tile_count`` squares, in RGB."""
