"""SRT, WebVTT and ASS through pysubs2, with the checks that it lacks.

pysubs2 takes a timing line that it does not recognize for text, and takes identifiers and comments
for text too. So each timing line is validated first, and only the cues are passed on.
"""

import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import pysubs2
from pysubs2.formats.subrip import SubripFormat

from cm2ray.signals.spans import UnreadableClipError

_TIME = r"(?:\d{1,4}:)?\d{1,4}:[0-5]\d(?:[.,]\d{1,9})?"
_ARROW = r"\s*(?:[-–—]{1,3} ?>|→)\s*"
_TIMING_LINE = re.compile(rf"({_TIME}){_ARROW}({_TIME})(?:\s.*)?")
# An arrow beside a time, or a complete timestamp at the start of a line.
_TIMING_LIKE_LINE = re.compile(
    r"--> *-?\d+[:.,]\d|\d[:.,]\d+ *-->|^\d+:\d+:\d+(?:[.,:]\d| *[-–—→])"
)
_WEBVTT_METADATA = re.compile(r"(?:NOTE|STYLE|REGION)(?:\s|$)")
_ASS_HEADINGS = {"[script info]", "[events]"}
_ASS_FORMAT = re.compile(r"format:\w+,start,end,style,(?:name|actor)(?:,\w+){4},text")
_ASS_DIALOGUE = re.compile(r"dialogue\s*:((?:[^,]*,){9}.*)", re.IGNORECASE)
_ASS_OVERRIDE = re.compile(r"\{[^{}]*\}")
_ASS_DRAWING = re.compile(r"\\p[1-9]")


class Subtitle(NamedTuple):
    """Times are in seconds. ``text`` has line breaks and HTML-like tags, and ``actor`` is ASS's."""

    start: float
    end: float
    text: str
    actor: str = ""


class _TimingFormat(SubripFormat):
    """SRT and WebVTT, with optional hours and a fraction of any length."""

    TIMESTAMP = re.compile(rf"(?:^(?={_TIME} --> )|(?<= --> ))({_TIME})")

    @staticmethod
    def timestamp_to_ms(groups: Sequence[str]) -> int:
        """``TIMESTAMP`` has one group, so ``groups`` is its text."""
        *_, hours, minutes, seconds = 0, *map(float, str(groups).replace(",", ".").split(":"))
        return pysubs2.make_time(h=hours, m=minutes, s=seconds)


def parse_subtitles(lines: Sequence[str]) -> list[Subtitle] | None:
    """``None`` if ``lines``, which are stripped, are in none of the formats."""
    if any(line.lower() in _ASS_HEADINGS for line in lines):
        return _parse_ass(lines)
    is_webvtt = next(filter(None, lines), "").startswith("WEBVTT")
    if is_webvtt or any(map(_TIMING_LINE.fullmatch, lines)):
        return _parse_srt_or_webvtt(lines, is_webvtt)
    return None


def _build_range_error(index: int, line: str) -> UnreadableClipError:
    return UnreadableClipError(
        f"line {index + 1} is not a range such as 00:00:01,000 --> 00:00:02,500: {line[:80]!r}"
    )


def _parse_srt_or_webvtt(lines: Sequence[str], is_webvtt: bool) -> list[Subtitle]:
    timings = {
        index: match for index, line in enumerate(lines) if (match := _TIMING_LINE.fullmatch(line))
    }
    skipped_indices = _find_identifiers(lines, list(timings), is_webvtt)
    if is_webvtt:
        skipped_indices |= _find_webvtt_metadata(lines)
    cue_lines = []
    for index, line in enumerate(lines):
        if index in timings:
            cue_lines.append(timings[index].expand(r"\1 --> \2"))
        elif line and index not in skipped_indices:
            if _TIMING_LIKE_LINE.search(line):
                raise _build_range_error(index, line)
            cue_lines.append(line)
    events = pysubs2.SSAFile()
    _TimingFormat.from_file(events, io.StringIO("\n".join(cue_lines)), "srt", keep_html_tags=True)
    subtitles = []
    for index, event in zip(timings, events, strict=True):
        if event.end < event.start:
            raise _build_range_error(index, lines[index])
        subtitles.append(_convert_event(event, event.text))
    return subtitles


def _find_identifiers(lines: Sequence[str], timing_indices: list[int], is_webvtt: bool) -> set[int]:
    """The indices of the lines that number or name a cue, unlike a cue's text ``42``."""
    if not timing_indices:
        return set()
    # A numbered file shows in its first cue how far each number is from its timing line.
    first_timing = timing_indices[0]
    previous = max((index for index in range(first_timing) if lines[index]), default=None)
    is_numbered = previous is not None and lines[previous].isdigit()
    distance = first_timing - previous if previous is not None and is_numbered else 0
    indices = set()
    for index in timing_indices[1:]:
        begins_block = index >= 2 and not lines[index - 2]
        if begins_block and lines[index - 1] and (is_webvtt or lines[index - 1].isdigit()):
            indices.add(index - 1)
        elif lines[index - distance].isdigit():
            indices.add(index - distance)
    return indices


def _find_webvtt_metadata(lines: Sequence[str]) -> set[int]:
    """The indices of the lines of comments, styles and regions."""
    indices = set()
    is_metadata = False
    for index, line in enumerate(lines):
        if not line or _TIMING_LINE.fullmatch(line):
            is_metadata = False
        elif index and not lines[index - 1] and _WEBVTT_METADATA.match(line):
            is_metadata = True
        if is_metadata:
            indices.add(index)
    return indices


def _parse_ass(lines: Sequence[str]) -> list[Subtitle]:
    subtitles = []
    for index, line in enumerate(lines):
        compact_line = "".join(line.lower().split())
        is_event_format = compact_line.startswith("format:") and "start" in compact_line
        if is_event_format and not _ASS_FORMAT.fullmatch(compact_line):
            raise UnreadableClipError(
                f"line {index + 1} does not have ASS's ten fields in their standard order"
            )
        if not compact_line.startswith("dialogue:"):
            continue
        event = _parse_ass_dialogue(line)
        if event is None or event.end < event.start:
            raise UnreadableClipError(
                f"line {index + 1} is not a dialogue with ten fields and a range such as "
                f"0:00:01.00,0:00:02.50: {line[:80]!r}"
            )
        if not _ASS_DRAWING.search(event.text):
            text = _ASS_OVERRIDE.sub("", event.text).replace(r"\n", " ")
            subtitles.append(_convert_event(event, text))
    return subtitles


def _parse_ass_dialogue(line: str) -> pysubs2.SSAEvent | None:
    if not (match := _ASS_DIALOGUE.fullmatch(line)):
        return None
    # The first field, a layer in ASS and a mark in SSA, is unused. As a mark, any value is valid.
    try:
        return pysubs2.SSAFile.from_string(f"Dialogue:{match[1]}", "ssa")[0]
    except ValueError:
        return None


def _convert_event(event: pysubs2.SSAEvent, text: str) -> Subtitle:
    text = text.replace(r"\N", "\n").replace(r"\h", " ")
    return Subtitle(event.start / 1000, event.end / 1000, text, event.name.strip())
