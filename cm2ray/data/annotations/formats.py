"""Recognizing an annotation file's format by its content."""

import json
import re

from cm2ray.data.annotations.audacity import is_audacity, parse_audacity
from cm2ray.data.annotations.boris_export import (
    BORIS_HEADER_NAMES,
    is_boris_export,
    parse_boris_export,
)
from cm2ray.data.annotations.boris_project import parse_boris_project
from cm2ray.data.annotations.columns import HEADER_NAMES
from cm2ray.data.annotations.cues import parse_cues
from cm2ray.data.annotations.elan import parse_elan
from cm2ray.data.annotations.label_studio import parse_label_studio
from cm2ray.data.annotations.plain import parse_plain_table
from cm2ray.data.annotations.tiers import StatedAnnotations, Tier
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError
from cm2ray.signals import workbook
from cm2ray.signals.table import MissingHeaderError, parse_table
from cm2ray.signals.text_encoding import decode_text

_BINARY_TABLE_SIGNATURES = (b"PAR1", *workbook.SIGNATURES)
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*[{\]])')
_XML_START = re.compile(r"\s*<(?:[?!]|ANNOTATION_DOCUMENT)")
# Audacity's labels and SRT have no header, so their files are empty if they have no annotations.
_HEADERLESS_SUFFIXES = (".txt", ".srt")


def parse_tiers(uri: str, content: bytes, frame_rate: float | None) -> list[Tier]:
    """A file without annotations may have no tiers. ``frame_rate`` converts frame numbers."""
    if content.startswith(_BINARY_TABLE_SIGNATURES):
        return _parse_table(content, frame_rate)
    text = decode_text(content)
    if not text.strip():
        if not uri.lower().endswith(_HEADERLESS_SUFFIXES):
            raise UserError("it is empty. A table without events still needs its header")
        return [_build_only_tier([], "it is empty, so the recording has no events")]
    if _XML_START.match(text):
        return parse_elan(text.lstrip())
    if _JSON_START.match(text):
        return _parse_json(text, frame_rate)
    lines = [line.strip() for line in text.splitlines()]
    if is_audacity(lines):
        return [_build_only_tier(parse_audacity(lines))]
    if (annotations := parse_cues(lines)) is not None:
        return [_build_only_tier(annotations)]
    return _parse_table(content, frame_rate)


def _build_only_tier(annotations: list[Annotation], *warnings: str) -> Tier:
    return Tier((), lambda: StatedAnnotations(annotations, warnings))


def _parse_json(text: str, frame_rate: float | None) -> list[Tier]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not valid JSON ({error})") from None
    if isinstance(document, dict) and "observations" in document:
        return parse_boris_project(document)
    return parse_label_studio(document, frame_rate)


def _parse_table(content: bytes, frame_rate: float | None) -> list[Tier]:
    try:
        table = parse_table(content, HEADER_NAMES | BORIS_HEADER_NAMES)
    except MissingHeaderError:
        raise UserError(
            "it has no header with start, end and label, and is no file of ELAN, BORIS, Label "
            "Studio, Audacity or subtitles"
        ) from None
    if is_boris_export(table):
        return parse_boris_export(table)
    return parse_plain_table(table, frame_rate)
