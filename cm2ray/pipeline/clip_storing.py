"""The tasks that fill the clip store. This module imports no torch, so they start quickly."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cm2ray.errors import UserError
from cm2ray.pipeline.step import ReadResult
from cm2ray.runtime.interface import MapContext
from cm2ray.signals.recordings import ClipRef, Recording
from cm2ray.signals.signal import MIN_ANOMALY_FRACTION, AnyStoredClip, IdleState
from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.store import ClipStore

RecordingClips = tuple[Recording, Mapping[Span, ClipRef]]


class ClipStatus(NamedTuple):
    """All that returns to the driver about one clip."""

    key: str
    error: str = ""
    encoding: Hashable = None
    seconds: float | None = None
    idle_state: IdleState | None = None
    warning: str = ""
    anomaly: str = ""


class StoreResult(ReadResult):
    """The fields are keyed by clip key, and omit the clips that have no value."""

    seconds: dict[str, float]
    idle_states: dict[str, IdleState]
    warnings: dict[str, str]


@dataclass(frozen=True)
class StoreRecordings:
    """Reads each recording once. If ``is_fitted``, the clips must suit the trained signal."""

    store: ClipStore
    is_fitted: bool

    def __call__(
        self, recordings: Sequence[RecordingClips], context: MapContext
    ) -> list[ClipStatus]:
        statuses = []
        for recording, refs in recordings:
            recording_statuses = []
            for ref, clip in self.store.store_clips(recording, refs):
                recording_statuses.append(self._inspect_clip(ref.key, clip))
                context.add_progress(1)
            statuses += _add_anomaly_warnings(recording_statuses)
        return statuses

    def _inspect_clip(self, key: str, clip: AnyStoredClip | UnreadableClipError) -> ClipStatus:
        if isinstance(clip, UnreadableClipError):
            return ClipStatus(key, error=str(clip))
        signal = self.store.signal
        anomaly = ""
        if self.is_fitted:
            try:
                signal.validate_clip(clip)
            except UserError as error:
                return ClipStatus(key, error=str(error))
            anomaly = signal.describe_anomaly(clip)
        idle_state = signal.find_idle_state(clip)
        encoding = signal.get_encoding(clip)
        return ClipStatus(key, "", encoding, clip.seconds, idle_state, clip.warning, anomaly)


def _add_anomaly_warnings(statuses: list[ClipStatus]) -> list[ClipStatus]:
    """``statuses`` are those of one recording."""
    if sum(bool(status.anomaly) for status in statuses) <= MIN_ANOMALY_FRACTION * len(statuses):
        return statuses
    return [
        status._replace(warning="; ".join(filter(None, [status.warning, status.anomaly])))
        for status in statuses
    ]
