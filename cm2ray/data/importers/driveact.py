"""Drive&Act (Martin et al., 2019): the mid-level activities of its three official splits.

Each view has separate annotation files and frame numbers, which drift apart by up to a
minute. So rows are paired by recording, annotation and chunk, and each view keeps its range.
"""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from cm2ray import storage
from cm2ray.data.importers.download import read_records
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.splits import SPLITS
from cm2ray.errors import UserError, suggest_name, truncate_lines
from cm2ray.signals.numbers import parse_frame
from cm2ray.signals.recordings import is_hidden

KINECT = {"rgb": "kinect_color", "ir": "kinect_ir", "depth": "kinect_depth"}
_VIEWS = (
    *KINECT.values(),
    *("inner_mirror", "a_column_co_driver", "a_column_driver", "ceiling", "steering_wheel"),
)
_ANNOTATIONS = re.compile(r"midlevel\.chunks_90\.split_([012])\.(train|val|test)\.csv")
_COLUMNS = (
    "participant_id",
    "file_id",
    "annotation_id",
    "frame_start",
    "frame_end",
    "activity",
    "chunk_id",
)


class _ChunkKey(NamedTuple):
    """Identifies a chunk across views."""

    recording: str
    annotation_id: int
    chunk_id: int


type _Rows = dict[_ChunkKey, dict[str, str]]


class _AnnotationKey(NamedTuple):
    view: str
    split_number: int
    subset: str


class _Chunk(NamedTuple):
    key: _ChunkKey
    subject: str
    label: str
    file_id: str
    start: int
    end: int


def _read_chunks(uri: str) -> Iterator[_Chunk]:
    for location, record in read_records(uri, _COLUMNS):
        try:
            participant = parse_frame(record["participant_id"])
            annotation_id = parse_frame(record["annotation_id"])
            chunk_id = parse_frame(record["chunk_id"])
            start = parse_frame(record["frame_start"])
            end = parse_frame(record["frame_end"])
        except ValueError as error:
            raise UserError(f"{location}: {error}") from None
        # The file's last dotted part names the view.
        file_id = record["file_id"].replace("\\", "/")
        recording = file_id.rpartition(".")[0] or file_id
        key = _ChunkKey(recording, annotation_id, chunk_id)
        yield _Chunk(key, f"vp{participant}", record["activity"], file_id, start, end)


class _Download:
    """The files under ``root``, at whatever depth the archives were unpacked."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.annotations: dict[_AnnotationKey, str] = {}
        self.videos: dict[str, str] = {}
        self.archives = []
        names = (name for name, _ in storage.list_files(root) if not is_hidden(name))
        for name in sorted(names, key=len, reverse=True):
            uri = f"{root}/{name}"
            directory, file = uri.split("/")[-2:]
            if match := _ANNOTATIONS.fullmatch(file):
                self.annotations[_AnnotationKey(directory, int(match[1]), match[2])] = uri
            elif file.endswith(".mp4"):
                self.videos[f"{directory}/{file.removesuffix('.mp4')}"] = uri
            elif file.endswith(".zip"):
                self.archives.append(file)

    def resolve_video(self, view: str, file_id: str) -> str:
        """The video's URI, or its expected URI once the view's archive is unpacked in the root."""
        directory = "kinect_depth_mp4" if view == "kinect_depth" else view
        return self.videos.get(file_id, posixpath.join(self.root, directory, f"{file_id}.mp4"))


def _find_annotations(
    download: _Download, views: Collection[str], split: int | None
) -> list[_AnnotationKey]:
    """The annotation files of ``views`` and ``split``. Raises ``UserError`` if none exists."""
    available_views = {key.view for key in download.annotations}
    if unknown_views := set(views).difference(_VIEWS, available_views):
        view = min(unknown_views)
        raise UserError(f"--view: Drive&Act has no view {view!r}.{suggest_name(view, _VIEWS)}")
    keys = [
        key
        for key in download.annotations
        if key.view in views and split in (None, key.split_number)
    ]
    if keys:
        return keys
    message = (
        f"{download.root} has no midlevel.chunks_90.split_{'N' if split is None else split}.*.csv "
        f"for {', '.join(views)}; they come in iccv_activities_3s.zip."
    )
    if available_views:
        message += f" There are some for: {', '.join(sorted(available_views))}."
    if download.archives:
        message += f" Unpack {', '.join(download.archives)} first."
    raise UserError(message)


def _merge_cells(row: dict[str, str], cells: Mapping[str, str], uri: str) -> None:
    for column, value in cells.items():
        if row.setdefault(column, value) != value:
            raise UserError(
                f"{uri}: the chunk {row['clip_id']} has the {column} {value}, "
                f"but {row[column]} elsewhere"
            )


def _add_view(
    rows: _Rows, download: _Download, sensor: str, view: str, split_columns: Mapping[int, str]
) -> list[str]:
    """Merge the chunks of ``view`` into ``rows``. Returns notes on missing files and frames."""
    missing_files = []
    empty_clip_ids = set()
    for split_number, subset in product(split_columns, SPLITS):
        uri = download.annotations.get(_AnnotationKey(view, split_number, subset))
        if not uri:
            missing_files.append(f"split_{split_number}.{subset}")
            continue
        for chunk in _read_chunks(uri):
            row = rows.setdefault(chunk.key, {"clip_id": "/".join(map(str, chunk.key))})
            cells = {"label": chunk.label, "subject": chunk.subject}
            cells[split_columns[split_number]] = subset
            if chunk.end > chunk.start:
                cells[sensor] = download.resolve_video(view, chunk.file_id)
                cells[f"{sensor}_start_frame"] = str(chunk.start)
                cells[f"{sensor}_end_frame"] = str(chunk.end)
            else:
                empty_clip_ids.add(row["clip_id"])
            _merge_cells(row, cells, uri)
    notes = []
    if missing_files:
        notes.append(f"{view} lacks the annotation files {', '.join(missing_files)}.")
    if empty_clip_ids:
        listing = truncate_lines(sorted(empty_clip_ids), 5)
        notes.append(f"{len(empty_clip_ids)} rows of {view} have no frames:\n{listing}")
    return notes


def _describe_missing_clips(
    rows: list[dict[str, str]], download: _Download, sensor: str, view: str
) -> Iterator[str]:
    if unpaired := [row["clip_id"] for row in rows if sensor not in row]:
        yield f"{len(unpaired)} rows have no partner in {view}:\n{truncate_lines(unpaired, 5)}"
    videos = {row[sensor] for row in rows if sensor in row}
    if missing := sorted(videos.difference(download.videos.values())):
        yield (
            f"{len(missing)} of {len(videos)} videos of {view} are missing. Put them at these "
            f"paths, or import again after downloading them:\n{truncate_lines(missing, 2)}"
        )


def import_driveact(
    root: str, views: Mapping[str, str], split: int | None = None
) -> ManifestBuilder:
    """``views`` maps sensors to views. Without ``split``, each available split gets a column."""
    if split not in (None, 0, 1, 2):
        raise UserError(f"--split must be 0, 1 or 2, not {split}")
    download = _Download(storage.resolve_uri(root))
    requested_views = {sensor: KINECT.get(view, view) for sensor, view in (views or KINECT).items()}
    annotations = _find_annotations(download, requested_views.values(), split)
    split_numbers = sorted({key.split_number for key in annotations})
    if len(split_numbers) == 1:
        split_columns = {split_numbers[0]: "split"}
    else:
        split_columns = {number: f"split_{number}" for number in split_numbers}

    notes = []
    annotated_views = {}
    for sensor, view in requested_views.items():
        if any(key.view == view for key in annotations):
            annotated_views[sensor] = view
        else:
            notes.append(f"No annotations for {view}, so there is no {sensor} column.")
    if split is None and len(split_numbers) < 3:
        listing = ", ".join(map(str, split_numbers))
        notes.append(f"Of the three splits there are annotations only for {listing}.")
    all_rows: _Rows = {}
    for sensor, view in annotated_views.items():
        notes += _add_view(all_rows, download, sensor, view, split_columns)

    rows = [row for _, row in sorted(all_rows.items()) if row.keys() & annotated_views.keys()]
    if len(rows) < len(all_rows):
        notes.append(f"{len(all_rows) - len(rows)} rows have frames in no view, and are left out.")
    columns = ["clip_id", "label", "subject", *split_columns.values()]
    for sensor, view in annotated_views.items():
        notes += _describe_missing_clips(rows, download, sensor, view)
        columns += [sensor, f"{sensor}_start_frame", f"{sensor}_end_frame"]
    return ManifestBuilder(columns, list(annotated_views), rows, notes)
