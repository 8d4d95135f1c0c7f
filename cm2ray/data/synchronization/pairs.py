"""The pairs of recordings that a manifest's rows use together."""

from dataclasses import dataclass, field

from cm2ray.data.manifest import Manifest
from cm2ray.data.rows import Clip
from cm2ray.data.synchronization.estimation import round_clock
from cm2ray.data.timing import Clock
from cm2ray.signals.recordings import Recording
from cm2ray.signals.spans import END_SLACK_SECONDS, Span

_MAX_LISTED_ROWS = 5


@dataclass
class Pair:
    """A later sensor's recording, and that of the first sensor of the same ``clips``."""

    reference_sensor: str
    sensor: str
    reference_recording: Recording
    recording: Recording
    clips: list[Clip] = field(default_factory=list)

    @property
    def sensors(self) -> tuple[str, str]:
        return self.reference_sensor, self.sensor

    @property
    def stated_clock(self) -> Clock | None:
        """The sensor's time from the reference recording's. It is ``None`` if the rows differ."""
        row_clocks = {
            (get_clock(clip, self.reference_sensor), get_clock(clip, self.sensor))
            for clip in self.clips
        }
        if len(row_clocks) > 1:
            return None
        [(reference_clock, clock)] = row_clocks
        offset = clock.to_sensor_time(reference_clock.to_reference_time(0))
        return Clock(offset, (clock.drift - reference_clock.drift) / (1 + reference_clock.drift))

    def convert_to_row_clock(self, clock: Clock) -> Clock:
        """``clock`` counts from the reference recording, whose sensor may have an offset too."""
        reference_clock = get_clock(self.clips[0], self.reference_sensor)
        drift = (1 + clock.drift) * (1 + reference_clock.drift) - 1
        return round_clock(Clock(clock.to_sensor_time(reference_clock.offset), drift))


def get_clock(clip: Clip, sensor: str) -> Clock:
    return clip.range_clocks.get(sensor) or clip.clocks.get(sensor, Clock())


def move_range(clip: Clip, sensor: str, clock: Clock, file_seconds: float) -> Span | None:
    """The sensor's span of the shared range under ``clock``, or ``None`` outside its file."""
    previous_clock = clip.range_clocks[sensor]

    def move_time(seconds: float) -> float:
        return round(clock.to_sensor_time(previous_clock.to_reference_time(seconds)), 6)

    span = clip.sources[sensor].span
    start = move_time(span.start)
    if not 0 <= start < file_seconds:
        return None
    if span.end is None:
        return span._replace(start=start)
    end = move_time(span.end)
    return span._replace(start=start, end=end) if end <= file_seconds + END_SLACK_SECONDS else None


def format_clock(clock: Clock) -> str:
    return f"offset {clock.offset:.2f} s, drift {clock.drift:.4%}"


def format_rows(clips: list[Clip]) -> str:
    rows = sorted({clip.row for clip in clips})
    listing = ", ".join(map(str, rows[:_MAX_LISTED_ROWS]))
    if len(rows) > _MAX_LISTED_ROWS:
        listing += f" and {len(rows) - _MAX_LISTED_ROWS} more"
    return f"row {listing}" if len(rows) == 1 else f"rows {listing}"


def _have_common_times(clip: Clip, reference_sensor: str, sensor: str) -> bool:
    """Whether both take the row's range in seconds, or neither has a range."""
    if reference_sensor in clip.own_range_sensors or sensor in clip.own_range_sensors:
        return False
    return (reference_sensor in clip.range_clocks) == (sensor in clip.range_clocks)


def list_pairs(manifest: Manifest, clips: list[Clip]) -> list[Pair]:
    """Each pair once, by its first row. Two tracks of one file share a clock, and are no pair."""
    ordered_sensors = [
        name for name in manifest.column_order if name not in manifest.side_modalities
    ]
    pairs: dict[tuple[str, str, Recording, Recording], Pair] = {}
    for clip in clips:
        sensors = [name for name in ordered_sensors if name in clip.sources]
        if not clip.annotations_uri:
            sensors = [name for name in sensors if name in manifest.modalities]
        for sensor in sensors[1:]:
            reference_recording = clip.sources[sensors[0]].recording
            recording = clip.sources[sensor].recording
            if recording.uri != reference_recording.uri and _have_common_times(
                clip, sensors[0], sensor
            ):
                key = sensors[0], sensor, reference_recording, recording
                pairs.setdefault(key, Pair(*key)).clips.append(clip)
    return list(pairs.values())
