"""Subtitles as annotations. A cue's text is its label."""

import html
import re

from cm2ray.data.timing import Annotation
from cm2ray.signals.subtitles import parse_subtitles

_STYLE_TAG = re.compile(r"</?(?:[bius]|font)(?: [^<>]*)?>|\{\\[^{}]*\}", re.IGNORECASE)
# The subtitles that cm2ray writes end in a confidence, and break up markup with word joiners.
_CONFIDENCE = re.compile(r" \(\d{1,3}%\)$")
_WORD_JOINER = "\u2060"


def parse_cues(lines: list[str]) -> list[Annotation] | None:
    """``None`` if ``lines``, which are stripped, are not subtitles."""
    subtitles = parse_subtitles(lines)
    if subtitles is None:
        return None
    labels = [_STYLE_TAG.sub("", subtitle.text).replace(_WORD_JOINER, "") for subtitle in subtitles]
    if all(map(_CONFIDENCE.search, labels)):
        labels = [_CONFIDENCE.sub("", label) for label in labels]
    if lines[0].startswith("WEBVTT"):
        labels = list(map(html.unescape, labels))
    return [
        Annotation(subtitle.start, subtitle.end, label)
        for subtitle, label in zip(subtitles, labels, strict=True)
    ]
