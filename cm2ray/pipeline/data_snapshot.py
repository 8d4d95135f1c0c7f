"""A run's data as it was at the start: the manifest's files, and its rows with fingerprints."""

import hashlib
import posixpath
from collections.abc import Mapping, Sequence
from functools import cache

import pyarrow as pa

from cm2ray import storage
from cm2ray.data.manifest import Manifest
from cm2ray.data.task import get_target_cells
from cm2ray.pipeline.run_record import DataRecord
from cm2ray.report.spreadsheet import decode_parquet, encode_parquet
from cm2ray.signals.parquet_parts import list_parts
from cm2ray.signals.spans import Span

_DIRECTORY = "manifests"


class DataSnapshot:
    """``manifests`` are the splits of one file. ``tables`` is keyed by their split columns.

    Its directory is named after its content, so a snapshot never replaces another run's.
    """

    def __init__(self, manifests: Sequence[Manifest], target_columns: Sequence[str]) -> None:
        uri = manifests[0].uri
        self.tables = {
            manifest.split_column: _build_row_table(manifest, target_columns)
            for manifest in manifests
        }
        parts = _read_manifest_parts(uri)
        row_files = {column: f"{column or 'rows'}.parquet" for column in self.tables}
        copy_name = f"manifest{posixpath.splitext(uri)[1]}"
        self._files = {row_files[name]: encode_rows(table) for name, table in self.tables.items()}
        self._files |= {copy_name + suffix: content for suffix, content in parts.items()}
        directory = f"{_DIRECTORY}/{_compute_content_digest(self._files)}"
        self.record = DataRecord(
            manifest=uri,
            manifest_digest=_compute_content_digest(parts),
            directory=directory,
            manifest_copy=f"{directory}/{copy_name}",
            row_files=row_files,
        )

    def write_files(self, output: str) -> None:
        for name, content in self._files.items():
            storage.write_bytes(f"{output}/{self.record.directory}/{name}", content)


def compute_manifest_digest(uri: str) -> str | None:
    """``None`` if there is no manifest at ``uri``."""
    parts = _read_manifest_parts(uri)
    return _compute_content_digest(parts) if parts else None


def encode_rows(table: pa.Table) -> bytes:
    return encode_parquet(table, "zstd")


def read_rows(uri: str) -> pa.Table | None:
    """``None`` if the file is missing or corrupt."""
    if not storage.exists(uri):
        return None
    return decode_parquet(storage.read_bytes(uri))


def read_recorded_rows(output: str, data: DataRecord, split_column: str) -> pa.Table | None:
    """The rows under ``split_column``, or under the first one if the record has no such column."""
    name = data.row_files.get(split_column) or min(data.row_files.values())
    return read_rows(f"{output}/{data.directory}/{name}")


def _read_manifest_parts(uri: str) -> dict[str, bytes]:
    """The content of a file or of a Parquet directory's parts, by what follows ``uri``."""
    suffixes = [""] if storage.exists(uri) else [f"/{name}" for name in list_parts(uri)]
    return {suffix: storage.read_bytes(uri + suffix) for suffix in suffixes}


def _compute_content_digest(files: Mapping[str, bytes]) -> str:
    return storage.compute_digest(files, lambda content: hashlib.sha256(content).hexdigest())


def _build_row_table(manifest: Manifest, target_columns: Sequence[str]) -> pa.Table:
    clips = manifest.clips
    targets = get_target_cells(manifest, target_columns).tolist()
    columns: dict[str, Sequence[object]] = {
        "row": [clip.manifest_row for clip in clips],
        "split": [clip.split for clip in clips],
        "label": list(map(", ".join, targets)),
    }
    fingerprints = manifest.get_fingerprints()
    directory = f"{storage.get_real_parent(manifest.uri)}/"
    format_range = cache(_format_range)
    for name in manifest.modalities:
        files = []
        ranges = []
        file_fingerprints = []
        for clip in clips:
            if name not in clip.sources:
                files.append("")
                ranges.append("")
                file_fingerprints.append("")
                continue
            (uri, fps, track, _), span = clip.sources[name]
            files.append(uri.removeprefix(directory))
            ranges.append(format_range(span, track, fps))
            # The index gives a missing file its URI as its fingerprint.
            file_fingerprints.append("" if fingerprints[uri] == uri else fingerprints[uri])
        columns[f"{name}_file"] = files
        columns[f"{name}_range"] = ranges
        columns[f"{name}_fingerprint"] = file_fingerprints
    return pa.table(columns)


def _format_range(span: Span, track: str, fps: float | None) -> str:
    parts = []
    if track:
        parts.append(f"track {track}")
    if span != Span():
        end = "end" if span.end is None else f"{span.end:.12g}"
        parts.append(f"{span.unit} {span.start:.12g} to {end}")
    if fps:
        parts.append(f"{fps:.12g} fps")
    return " ".join(parts)
