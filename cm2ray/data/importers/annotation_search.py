"""Telling a directory's annotation files from its recordings."""

import io
import posixpath
from typing import NamedTuple

from cm2ray import storage
from cm2ray.data.annotations.formats import parse_tiers
from cm2ray.data.annotations.locations import TABLE_SUFFIXES, TOOL_SUFFIXES
from cm2ray.data.annotations.stated import read_content
from cm2ray.data.annotations.tiers import Tier
from cm2ray.data.sensor_columns import names_description
from cm2ray.errors import UserError
from cm2ray.signals.kinds import TEXT_SERIES_SUFFIXES, get_file_kind, has_name_token
from cm2ray.signals.recordings import is_hidden, select_video_files
from cm2ray.signals.series_reading import holds_other_text
from cm2ray.signals.text_encoding import read_text_head

ANNOTATION_NAME_PATTERN = "annotations?|labels?|events|elan|eaf|boris|audacity|srt"


class DirectoryContents(NamedTuple):
    """Paths are relative. ``annotations`` maps each file to the recordings that it names."""

    annotations: dict[str, list[str]]
    recordings: list[str]
    other_files: list[str]


def classify_files(root: str) -> DirectoryContents:
    sizes = {path: metadata.size for path, metadata in storage.list_files(root)}
    paths = sorted(path for path in sizes if not is_hidden(path))
    videos = set(select_video_files(root, paths))
    contents = DirectoryContents({}, [], [])
    for path in paths:
        uri = f"{root}/{path}"
        tiers = _sniff_tiers(uri) if sizes[path] else None
        if tiers is not None or _names_annotations(path):
            contents.annotations[path] = [name for tier in tiers or () for name in tier.recordings]
        elif not sizes[path]:
            contents.other_files.append(path)
        elif path in videos or get_file_kind(path) == "audio" or _holds_series(uri, path):
            contents.recordings.append(path)
        else:
            contents.other_files.append(path)
    return contents


def _names_annotations(path: str) -> bool:
    """Such a file is paired even if it is invalid, so that ``check`` reports its error."""
    has_suffix = path.lower().endswith(TOOL_SUFFIXES + TABLE_SUFFIXES)
    return has_suffix and has_name_token(path, ANNOTATION_NAME_PATTERN)


def _holds_series(uri: str, path: str) -> bool:
    if get_file_kind(path) != "series" or names_description(posixpath.basename(path)):
        return False
    return not (path.lower().endswith(TEXT_SERIES_SUFFIXES) and holds_other_text(uri))


def _sniff_tiers(uri: str) -> list[Tier] | None:
    """``None`` if the file holds no annotations. A text table is recognized by its first lines."""
    try:
        if uri.lower().endswith(TOOL_SUFFIXES):
            return parse_tiers(uri, read_content(uri), None)
        if uri.lower().endswith(TEXT_SERIES_SUFFIXES):
            return parse_tiers(uri, _read_first_lines(uri), None)
    except UserError:
        return None
    return None


def _read_first_lines(uri: str) -> bytes:
    text, is_truncated = read_text_head(uri)
    lines = io.StringIO(text).readlines()
    if is_truncated and len(lines) > 1:
        lines.pop()
    return "".join(lines).encode()
