"""Trees with one directory per class, one tree for each sensor: ``SENSOR/[SPLIT/]CLASS/CLIP``.

A clip is a video, a directory of frames, a time series or an audio file. The split may also precede
the sensor. Clips are paired across sensors by class and name, ignoring the file's suffix and the
sensor's name.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping

from cm2ray import storage
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.sensor_columns import names_description
from cm2ray.data.splits import SPLIT_NAMES
from cm2ray.errors import UserError, truncate_lines
from cm2ray.signals.images import IMAGE_SUFFIXES
from cm2ray.signals.kinds import get_file_kind
from cm2ray.signals.recordings import is_hidden, select_video_files
from cm2ray.signals.table import normalize_column_name

# Manifest rows by split, label and clip name.
type _Rows = dict[tuple[str, str, str], dict[str, str]]


def _list_clips(directory: str) -> tuple[list[str], list[str]]:
    """The relative paths of the clips under ``directory``, and of all its other files."""
    names = {name for name, _ in storage.list_files(directory) if not is_hidden(name)}
    clips = set(select_video_files(directory, names))
    other_files = names - clips
    # An image beside videos or above other clips is a thumbnail, not a frame.
    image_directories = {
        posixpath.dirname(name) for name in other_files if name.lower().endswith(IMAGE_SUFFIXES)
    }
    ancestors = {
        path.rsplit("/", level)[0]
        for path in clips | image_directories
        for level in range(1, path.count("/") + 1)
    }
    frame_directories = image_directories - ancestors - {""}
    non_clip_files = [
        name for name in other_files if posixpath.dirname(name) not in frame_directories
    ]
    clips |= frame_directories
    clips |= _select_other_clips(non_clip_files, clips)
    return sorted(clips), sorted(set(non_clip_files) - clips)


def _select_other_clips(names: list[str], videos: set[str]) -> set[str]:
    """The time series and audio files among ``names``, without the files that accompany clips."""
    parts_by_name = {
        name: _extract_split(name)[1]
        for name in names
        if get_file_kind(name) in ("series", "audio")
    }
    video_parts = [_extract_split(path)[1] for path in videos]
    depths = Counter(len(parts) for parts in video_parts or parts_by_name.values())
    depth = max(depths, key=lambda depth: (depths[depth], depth), default=0)
    if depth < 2 or (videos and depth == 2):
        return set()
    video_sensors = {parts[0] for parts in video_parts}
    return {
        name
        for name, parts in parts_by_name.items()
        if len(parts) == depth
        and (depth == 2 or not (parts[0] in video_sensors or names_description(parts[0])))
    }


def _extract_split(path: str) -> tuple[str, list[str]]:
    parts = path.split("/")
    for index, part in enumerate(parts[:-2]):
        if split := SPLIT_NAMES.get(part.casefold()):
            return split, parts[:index] + parts[index + 1 :]
    return "", parts


def _get_clip_name(file: str, sensor: str) -> str:
    stem = posixpath.splitext(file)[0] if get_file_kind(file) else file
    return remove_sensor_name(stem, sensor)


def remove_sensor_name(stem: str, sensor: str) -> str:
    escaped = re.escape(sensor)
    return re.sub(rf"^{escaped}[-_. ]|[-_. ]{escaped}$", "", stem, flags=re.IGNORECASE)


def _add_tree(rows: _Rows, directory: str, paths: list[str], tree_sensor: str) -> set[str]:
    """Add the clips at ``paths`` to ``rows``, and return their sensors.

    Without ``tree_sensor``, the paths name the sensors, or the tree has a single sensor.
    """
    split_paths = [_extract_split(path) for path in paths]
    first_split, _ = split_paths[0]
    has_sensor_level = not tree_sensor and any(len(parts) != 2 for _, parts in split_paths)
    depth = 3 if has_sensor_level else 2
    layout = "SENSOR/[SPLIT/]CLASS/CLIP" if has_sensor_level else "[SPLIT/]CLASS/CLIP"
    default_sensor = tree_sensor or get_file_kind(paths[0]) or "video"
    sensors = set()
    for path, (split, parts) in zip(paths, split_paths, strict=True):
        uri = f"{directory}/{path}"
        if len(parts) != depth or bool(split) != bool(first_split):
            raise UserError(f"{uri} does not lie at {layout}, like the other clips")
        sensor = parts[0] if has_sensor_level else default_sensor
        sensor = normalize_column_name(sensor)
        label = parts[-2]
        name = _get_clip_name(parts[-1], sensor)
        clip_id = "/".join(filter(None, (split, label, name)))
        row = rows.setdefault(
            (split, label, name), {"clip_id": clip_id, "label": label, "split": split}
        )
        if sensor in row:
            raise UserError(f"{row[sensor]} and {uri} are both the clip {clip_id}")
        row[sensor] = uri
        sensors.add(sensor)
    return sensors


def rank_sensor(name: str, rows: list[dict[str, str]]) -> tuple[bool, bool, str]:
    """Pretrained weights suit color video best, so it is trained first, and other video next."""
    uri = next(row[name] for row in rows if name in row)
    is_video = get_file_kind(uri) in ("video", None)
    return not is_video, not re.search("rgb|colou?r", name), name


def import_folders(root: str, trees: Mapping[str, str]) -> ManifestBuilder:
    """``trees`` maps sensors to directories. If it is empty, each subdirectory is a sensor."""
    root = storage.resolve_uri(root)
    directories = {name: storage.resolve_uri(path, root) for name, path in trees.items()}
    rows: _Rows = {}
    sensors = set()
    skipped_files = []
    for tree_sensor, directory in (directories or {"": root}).items():
        paths, other_files = _list_clips(directory)
        skipped_files += [f"{directory}/{name}" for name in other_files]
        if not paths:
            raise UserError(
                f"{directory} holds no videos, directories of frames, time series or audio files"
            )
        sensors |= _add_tree(rows, directory, paths, tree_sensor)

    sorted_rows = [rows[key] for key in sorted(rows)]
    if trees:
        sensor_order = list(map(normalize_column_name, trees))
    else:
        sensor_order = sorted(sensors, key=lambda name: rank_sensor(name, sorted_rows))
    notes = []
    for sensor in sensor_order:
        if unpaired := [row["clip_id"] for row in sorted_rows if sensor not in row]:
            notes.append(
                f"{len(unpaired)} clips have no partner in {sensor}:\n{truncate_lines(unpaired, 5)}"
            )
    if skipped_files:
        listing = truncate_lines(skipped_files, 5)
        notes.append(f"{len(skipped_files)} files are not clips:\n{listing}")
    columns = ["clip_id", "label"]
    if any(row["split"] for row in sorted_rows):
        columns.append("split")
    return ManifestBuilder([*columns, *sensor_order], sensor_order, sorted_rows, notes)
