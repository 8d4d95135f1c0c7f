"""An image of sample clips as the model receives them, with one column for each sensor."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest

import cv2
import numpy as np

from cm2ray import storage
from cm2ray.data.annotations.treatments import POINT_EVENT_SECONDS
from cm2ray.data.check import CheckReport
from cm2ray.data.rows import Clip
from cm2ray.data.timing import Annotation, Clock
from cm2ray.errors import UserError
from cm2ray.escaping import escape_control_characters
from cm2ray.signals.audio import read_audio
from cm2ray.signals.curves import draw_curves
from cm2ray.signals.frame_packing import pack_clips
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.preprocess import fit_value_range, preprocess_frames
from cm2ray.signals.recordings import Source, group_by_recording
from cm2ray.signals.series import Series
from cm2ray.signals.series_reading import read_series
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.spans import MAX_CLIP_SECONDS, Span
from cm2ray.signals.time_units import compute_median_interval

_MIN_ROWS = 12
_MAX_ROWS = 40
_TILE_SIZE = 96
_CAPTION_HEIGHT = 22
_COLUMN_GAP = 12
_MAX_CAPTION_LENGTH = 200
_FONT_PIXELS = 14
_MIN_GAP_SAMPLES = 3
_MAX_EXCERPT_SECONDS = 10
# With a power of two, a size in inches converts to pixels without rounding.
_DPI = 64


def validate_output_uri(uri: str) -> str:
    if not uri.lower().endswith(".png"):
        raise UserError(f"--sheet must name a .png file, not {uri}")
    if storage.exists(uri):
        raise UserError(f"--sheet: {uri} exists; remove it or name another file")
    return uri


def _cut_excerpt(clip: Clip, event: Annotation) -> Clip:
    """The beginning of ``event``, on each sensor's clock."""
    seconds = min(event.end - event.start, _MAX_EXCERPT_SECONDS) or POINT_EVENT_SECONDS
    sources = {}
    for name, source in clip.sources.items():
        start = max(clip.clocks.get(name, Clock()).to_sensor_time(event.start), 0)
        sources[name] = source._replace(span=Span(start, start + seconds, "seconds"))
    return replace(clip, label=event.label, sources=sources)


def _list_candidates(report: CheckReport) -> Iterator[Clip]:
    """An uncut recording gives the first event of each class, or else its beginning."""
    for decoded in {decoded.clip.row: decoded for decoded in report.clips}.values():
        events = report.annotations.get(decoded.clip.row, [])
        first_events = {event.label: event for event in reversed(events)}
        if first_events:
            yield from (_cut_excerpt(decoded.clip, event) for event in first_events.values())
        elif (decoded.seconds or 0) > MAX_CLIP_SECONDS:
            yield _cut_excerpt(decoded.clip, Annotation(0, _MAX_EXCERPT_SECONDS, ""))
        else:
            yield decoded.clip


def _select_clips(report: CheckReport) -> list[Clip]:
    """Select round-robin over the classes, so that each is shown up to the row limit."""
    by_label: dict[str, list[Clip]] = {}
    for clip in _list_candidates(report):
        by_label.setdefault(clip.label, []).append(clip)
    interleaved = [clip for clip in chain.from_iterable(zip_longest(*by_label.values())) if clip]
    row_count = min(max(len(by_label), _MIN_ROWS), _MAX_ROWS)
    return sorted(interleaved[:row_count], key=lambda clip: clip.label)


def _render_strips(sources: list[Source], clip_format: ClipFormat) -> dict[Source, np.ndarray]:
    """One row of tiles for each readable source of a sensor."""
    stored_clips = {
        Source(recording, span): phases[0]
        for recording, spans in group_by_recording(sources).items()
        for span, phases in pack_clips(recording, spans, clip_format)
        if isinstance(phases, list)
    }
    value_range = fit_value_range(clip for clip in stored_clips.values() if clip.is_16_bit)
    tile_shape = (_TILE_SIZE, _TILE_SIZE)
    strips = {}
    for source, clip in stored_clips.items():
        frames = preprocess_frames(clip, clip_format.size, value_range if clip.is_16_bit else None)
        tiles = [cv2.resize(frame, tile_shape, interpolation=cv2.INTER_AREA) for frame in frames]
        strips[source] = np.hstack(tiles)
    return strips


def _arrange_samples(series: Series) -> np.ndarray:
    """The values in the order of the channels' names, with rows of NaN that show gaps in time."""
    order = sorted(range(len(series.channels)), key=series.channels.__getitem__)
    values = series.values[:, order]
    interval = compute_median_interval(series.timestamps)
    if not interval:
        return values
    gap_lengths = np.diff(series.timestamps) / interval - 1
    gap_lengths[gap_lengths < _MIN_GAP_SAMPLES] = 0
    # However long the gaps are, the samples keep half of the width.
    gap_lengths *= min(len(values) / (gap_lengths.sum() or 1), 1)
    positions = np.repeat(np.arange(1, len(values)), gap_lengths.astype(int))
    return np.insert(values, positions, np.nan, axis=0)


def _render_curves(sources: list[Source], kind: SensorKind, width: int) -> dict[Source, np.ndarray]:
    """One strip for each readable source of a time series or of audio."""
    read_clips = read_series if kind == "series" else read_audio
    strips = {}
    for recording, spans in group_by_recording(sources).items():
        for span, clip in read_clips(recording, spans):
            if isinstance(clip, Series):
                values = _arrange_samples(clip)
            elif isinstance(clip, np.ndarray):
                values = clip[:, None]
            else:
                continue
            strips[Source(recording, span)] = draw_curves(values, width, _TILE_SIZE)
    return strips


def _render_caption(caption: str, width: int) -> np.ndarray:
    """RGB pixels. OpenCV's fonts have no Chinese, Japanese or Korean characters."""
    import matplotlib
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    from cm2ray.fonts import get_label_style

    line = escape_control_characters(caption[:_MAX_CAPTION_LENGTH]).replace("\n", " ")
    with matplotlib.rc_context(get_label_style()):
        figure = Figure((width / _DPI, _CAPTION_HEIGHT / _DPI), dpi=_DPI)
        figure.text(2 / width, 0.25, line, fontsize=_FONT_PIXELS * 72 / _DPI)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def write_contact_sheet(uri: str, report: CheckReport, clip_format: ClipFormat) -> None:
    clips = _select_clips(report)
    sensors = report.manifests[0].modalities
    column_width = max(clip_format.frames * _TILE_SIZE, 400) + _COLUMN_GAP
    row_height = _CAPTION_HEIGHT + _TILE_SIZE
    sheet = np.full((len(clips) * row_height, len(sensors) * column_width, 3), 255, np.uint8)
    for column_index, sensor in enumerate(sensors):
        left = column_index * column_width
        sources = [clip.sources[sensor] for clip in clips if sensor in clip.sources]
        kind = report.manifests[0].kinds[sensor]
        if kind == "video":
            strips = _render_strips(sources, clip_format)
        else:
            strips = _render_curves(sources, kind, column_width - _COLUMN_GAP)
        for row_index, clip in enumerate(clips):
            top = row_index * row_height + _CAPTION_HEIGHT
            caption = f"{sensor}   row {clip.row}   {clip.label or '(unlabelled)'}"
            source = clip.sources.get(sensor)
            if source in strips:
                strip = strips[source]
                sheet[top : top + _TILE_SIZE, left : left + strip.shape[1]] = strip
            else:
                caption += "   (missing or unreadable)"
            caption_area = sheet[top - _CAPTION_HEIGHT : top, left : left + column_width]
            caption_area[:] = _render_caption(caption, column_width)
    _, png = cv2.imencode(".png", sheet[..., ::-1])
    storage.write_bytes(uri, png.tobytes())
