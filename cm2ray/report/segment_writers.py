"""A timeline as a file: a table, JSON, subtitles or a plot."""

import html
import io
import posixpath
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import pysubs2

from cm2ray import storage
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError
from cm2ray.escaping import escape_control_characters
from cm2ray.evaluation.segments import Segment, Segments
from cm2ray.report.elan_writer import encode_elan
from cm2ray.signals.csv_format import encode_spreadsheet

# Players read <b> and {\an8} in SubRip as styles, and SubRip has no escapes. This invisible
# character breaks up such markup.
_WORD_JOINER = "\u2060"
_MAX_LABEL_LENGTH = 40
_MAX_PLOT_ROWS = 100


def _encode_table(timeline: Segments) -> bytes:
    return encode_spreadsheet([Segment._fields, *timeline])


def _format_label(label: str) -> str:
    """One line without control characters, which XML forbids and which can end a subtitle."""
    return escape_control_characters(" ".join(label.split()))


def _encode_elan(timeline: Segments) -> bytes:
    return encode_elan(
        [
            Annotation(segment.start, segment.end, _format_label(segment.label))
            for segment in timeline
        ]
    )


def _format_cue(segment: Segment) -> str:
    return f"{_format_label(segment.label)} ({segment.confidence:.0%})"


def _escape_subrip(text: str) -> str:
    escapes = str.maketrans({character: character + _WORD_JOINER for character in "<{"})
    # A line with --> could be parsed as the times of another cue.
    escapes[ord(">")] = _WORD_JOINER + ">"
    return text.translate(escapes)


def _escape_webvtt(text: str) -> str:
    return html.escape(text, quote=False)


def _encode_subtitles(
    subtitle_format: str, escape_markup: Callable[[str], str], timeline: Segments
) -> bytes:
    subtitles = pysubs2.SSAFile()
    for segment in timeline:
        # pysubs2 reads \N, \n and \h as whitespace.
        text = escape_markup(_format_cue(segment)).replace("\\", "\\" + _WORD_JOINER)
        start = pysubs2.make_time(s=segment.start)
        end = pysubs2.make_time(s=segment.end)
        subtitles.append(pysubs2.SSAEvent(start, end, text))
    # Without keep_ssa_tags, pysubs2 removes any text in braces.
    return subtitles.to_string(subtitle_format, keep_ssa_tags=True).encode()


def _format_tick_label(label: str) -> str:
    text = _format_label(label)
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def _group_plot_rows(timeline: Segments) -> dict[str, list[Segment]]:
    """The segments of each row, by its title. The labels with the least time share one row."""
    seconds_by_label: defaultdict[str, float] = defaultdict(float)
    for segment in timeline:
        seconds_by_label[segment.label] += segment.end - segment.start
    labels = sorted(seconds_by_label.keys() - {timeline.unknown_label})
    labels.sort(key=seconds_by_label.__getitem__, reverse=True)
    rows: dict[str, list[Segment]] = {label: [] for label in sorted(labels[:_MAX_PLOT_ROWS])}
    other_title = f"({len(labels) - _MAX_PLOT_ROWS} other labels)"
    if len(labels) > _MAX_PLOT_ROWS:
        rows[other_title] = []
    if timeline.unknown_label in seconds_by_label:
        rows[timeline.unknown_label] = []
    for segment in timeline:
        rows[segment.label if segment.label in rows else other_title].append(segment)
    return rows


def _outline_bar(
    segment: Segment, bottom: float, seconds_per_unit: int
) -> list[tuple[float, float]]:
    left = segment.start / seconds_per_unit
    right = segment.end / seconds_per_unit
    top = bottom - 0.85 * segment.confidence
    return [(left, bottom), (left, top), (right, top), (right, bottom)]


def _draw_plot(image_format: str, timeline: Segments) -> bytes:
    """A row for each label. A segment's height is its confidence."""
    import matplotlib
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    from cm2ray.fonts import get_label_style

    rows = _group_plot_rows(timeline) or {"(no events)": []}
    unit, seconds_per_unit = ("minutes", 60) if timeline.seconds > 600 else ("seconds", 1)
    with matplotlib.rc_context(get_label_style() | {"svg.fonttype": "none"}):
        figure = Figure((12, 1 + 0.35 * len(rows)), dpi=120, layout="constrained")
        axes = figure.subplots()
        for row, (title, segments) in enumerate(rows.items()):
            bottom = row + 0.45
            bars = [_outline_bar(segment, bottom, seconds_per_unit) for segment in segments]
            color = "#bbbbbb" if title == timeline.unknown_label else f"C{row}"
            axes.add_collection(PolyCollection(bars, facecolors=color, linewidths=0))
            axes.axhline(bottom, color="#dde2e8", linewidth=0.8)
        axes.set_yticks(range(len(rows)), list(map(_format_tick_label, rows)))
        axes.set(xlim=(0, timeline.seconds / seconds_per_unit), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(f"{unit} (a bar's height is its confidence)")
        axes.spines[["top", "right"]].set_visible(False)
        content = io.BytesIO()
        figure.savefig(content, format=image_format)
    return content.getvalue()


_WRITERS: dict[str, Callable[[Segments], bytes]] = {
    ".csv": _encode_table,
    ".json": lambda timeline: storage.encode_json(timeline.as_json()),
    ".eaf": _encode_elan,
    ".srt": partial(_encode_subtitles, "srt", _escape_subrip),
    ".vtt": partial(_encode_subtitles, "vtt", _escape_webvtt),
    ".png": partial(_draw_plot, "png"),
    ".svg": partial(_draw_plot, "svg"),
}


def create_segment_writer(path: str, force: bool) -> Callable[[Segments], None]:
    """Validates ``path`` immediately, so that an error precedes the scoring of a long recording."""
    uri = storage.resolve_uri(path)
    suffix = posixpath.splitext(path)[1].lower()
    if suffix not in _WRITERS:
        raise UserError(f"--out: {path} must end in one of {', '.join(_WRITERS)}")
    if storage.exists(uri) and not force:
        raise UserError(f"--out: {path} exists. Name another file, or add --force")
    return lambda timeline: storage.write_bytes(uri, _WRITERS[suffix](timeline))
