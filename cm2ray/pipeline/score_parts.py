"""The Parquet files of ``cm2ray score``, called parts: their clips, their names and their state.

Each part is named after all that decides its rows, so a rerun scores only the missing parts.
"""

import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple
from itertools import pairwise

import pyarrow as pa

from cm2ray import storage
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.rows import Clip
from cm2ray.inference.clip_scoring import batch_by_recording
from cm2ray.inference.score_table import ScoreRequest
from cm2ray.model.metadata import ModelMetadata
from cm2ray.report.spreadsheet import decode_parquet
from cm2ray.signals.fingerprints import fingerprint_recordings
from cm2ray.signals.recordings import identify_clips

_PART_NAME = re.compile(r"part-\d+-[0-9a-f]+\.parquet")
_FORMAT_VERSION = 2
_MIN_PART_SIZE = 16
_MAX_PART_SIZE = 1024
_TARGET_PART_COUNT = 1000


def plan_parts(
    manifest: Manifest, metadata: ModelMetadata, request: ScoreRequest
) -> dict[str, list[Clip]]:
    """Each part's clips, by the name of its file."""
    part_size = 1 if request.windows else _choose_part_size(len(manifest.clips))
    refs = identify_clips(manifest.iterate_sources())
    fingerprints = fingerprint_recordings(source.recording.uri for source in refs)
    request_key = storage.compute_digest(
        [_FORMAT_VERSION, metadata.model_dump(mode="json"), request]
    )
    # Clips from a directory listing have no row.
    is_listing = not manifest.clips[0].row
    if is_listing:
        batches = _batch_by_name(manifest.clips, part_size)
    else:
        batches = batch_by_recording(manifest.clips, manifest.modalities, part_size)
    parts = {}
    for part_index, indices in enumerate(batches):
        clips = [manifest.clips[index] for index in indices]
        sources = [source for clip in clips for source in clip.sources.values()]
        files = [(refs.get(source), fingerprints.get(source.recording.uri)) for source in sources]
        key = storage.compute_digest([request_key, files, list(map(astuple, clips))])
        number = 0 if is_listing else part_index
        parts[f"part-{number:06}-{key}.parquet"] = clips
    return parts


def _choose_part_size(clip_count: int) -> int:
    """A power of two, so that a few more clips seldom change it."""
    size = 2 ** (clip_count // _TARGET_PART_COUNT).bit_length()
    return min(max(size, _MIN_PART_SIZE), _MAX_PART_SIZE)


def _batch_by_name(clips: Sequence[Clip], batch_size: int) -> Iterator[list[int]]:
    """The clips' names decide where a batch ends, so a new file changes only its own batch."""
    bounds = {0, len(clips)}
    for index, clip in enumerate(clips):
        if zlib.crc32(clip.clip_id.encode(errors="replace")) % batch_size == 0:
            bounds.add(index + 1)
    for start, end in pairwise(sorted(bounds)):
        yield list(range(start, end))


def list_problems(table: pa.Table) -> list[Problem]:
    rows = table.select(["row", "error"]).to_pylist()
    return [Problem(row["row"], row["error"]) for row in rows if row["error"]]


def inspect_parts(
    directory: str, requested_names: Collection[str]
) -> tuple[dict[str, list[Problem]], list[str]]:
    """The problems in each intact part of this request, and the names of all other parts."""
    problems_by_part = {}
    superseded_names = []
    for name, _ in storage.list_files(directory, recursive=False):
        if not _PART_NAME.fullmatch(name):
            continue
        problems = _read_problems(f"{directory}/{name}") if name in requested_names else None
        if problems is None:
            superseded_names.append(name)
        else:
            problems_by_part[name] = problems
    return problems_by_part, superseded_names


def _read_problems(uri: str) -> list[Problem] | None:
    """``None`` if the part is corrupt."""
    table = decode_parquet(storage.read_bytes(uri))
    if table is None:
        return None
    try:
        return list_problems(table)
    except KeyError, ValueError:
        return None
