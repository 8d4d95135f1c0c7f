"""Reading a manifest's file: which columns are sensors, and each row as a clip."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from cm2ray import storage
from cm2ray.data.columns import (
    find_origin_columns,
)
from cm2ray.data.labels import find_clean_spellings
from cm2ray.data.manifest import Manifest, Problem, SideColumns, replace_labels
from cm2ray.data.manifest_splitting import (
    SplitOptions,
    read_subjects,
    select_split_manifest,
    split_automatically,
    split_by_columns,
)
from cm2ray.data.rows import RESERVED_COLUMNS, RowParser
from cm2ray.data.sensor_columns import (
    COMMON_SENSORS,
    find_sensor_columns,
    find_video_columns,
)
from cm2ray.errors import UserError, prefix_user_errors, suggest_name
from cm2ray.signals.kinds import SensorKind, infer_sensor_kind
from cm2ray.signals.numbers import DecimalMarks
from cm2ray.signals.table import Table, normalize_column_name, read_table

_PATH_PATTERN = re.compile(r"[^\s:a-z]*[a-z][^\s:][^\s:/\\]*[/\\]\S+", re.IGNORECASE)


def read_manifests(
    path: str,
    modalities: Sequence[str] | None = None,
    learned: Sequence[str] = (),
    sides: SideColumns | None = None,
    options: SplitOptions | None = SplitOptions(),
) -> list[Manifest]:
    """Read a file as one manifest for each of its splits. Most files have a single split.

    Without ``options``, the result is one manifest with every row, and split columns are ordinary
    columns. Row errors are collected in ``problems``, not raised. Without ``modalities``, every
    column that names a sensor's recordings is a modality. The ``learned`` sensors of a
    model come first, if the file has them.
    """
    uri = storage.resolve_uri(path)
    requested_columns = set(map(normalize_column_name, [*learned, *(modalities or ())]))
    table = read_table(uri, {*RESERVED_COLUMNS, *COMMON_SENSORS, *requested_columns})
    if not table.rows:
        raise UserError(f"{uri} has a header but no clips")

    directory = storage.get_real_parent(uri)

    @cache
    def resolve_cell(cell: str) -> str:
        return storage.resolve_uri(cell.replace("\\", "/"), directory)

    video_columns = find_video_columns(table, resolve_cell)
    detected_columns = video_columns
    if not sides:
        detected_columns = find_sensor_columns(table, video_columns, resolve_cell)
    origin_columns = find_origin_columns(table, detected_columns, resolve_cell)
    origin_columns = [name for name in origin_columns if name not in requested_columns]
    detected_columns = [name for name in detected_columns if name not in origin_columns]
    from_video = _copy_video_column(uri, table, sides) if sides else []
    selected = _select_modalities(uri, table, detected_columns, modalities, learned)
    side_modalities = selected[1:] if sides else []
    columns = {name: normalize_column_name(name) for name in selected}
    columns |= {column: column for column in detected_columns if column not in columns.values()}
    with prefix_user_errors(uri):
        kinds = _infer_kinds(table, selected, side_modalities)
        if sides:
            kinds[selected[0]] = "video"
        # Beside a camera, the shared `fps` is the camera's frame rate, and no table's sample rate.
        tables = [name for name in selected if video_columns and kinds[name] == "series"]
        parser = RowParser(table, columns, selected, resolve_cell, side_modalities, tables)
    manifest = Manifest(
        uri,
        selected,
        notes=table.notes,
        from_video=from_video,
        side_modalities=side_modalities,
        kinds=kinds,
        column_order=sorted(selected, key=lambda name: table.columns.index(columns[name])),
    )
    _parse_rows(manifest, table, parser)
    if not sides and "annotations" in table.columns:
        _add_reference_sensor(manifest, table, detected_columns)
    manifest.decimal_marks = DecimalMarks.from_table(table, parser.target_columns)
    class_columns = sides.class_columns if sides else ["label"]
    for name in class_columns:
        replace_labels(manifest.clips, name, find_clean_spellings)
    if modalities is None:
        manifest.notes += _describe_ignored_path_columns(manifest, origin_columns)
    if options is None:
        return [manifest]

    manifest.file_index = options.file_index or manifest.file_index
    class_column = sides.class_column if sides else "label"
    split_column = normalize_column_name(options.split_column)
    with prefix_user_errors(uri):
        read_subjects(manifest, class_column)
        if manifests := split_by_columns(manifest, table, split_column, class_column):
            return manifests
    if not options.splits_automatically:
        manifest.clips = [replace(clip, split="train") for clip in manifest.clips]
        return [manifest]
    # All the video columns count, so that the split does not depend on the selected sensors. Other
    # sensors count only without a video, so that adding one moves no clip.
    if set(video_columns).intersection(detected_columns):
        detected_columns = [name for name in detected_columns if name in video_columns]
        origin_columns = [name for name in origin_columns if name in video_columns]
    sensors = [name for name, column in columns.items() if column in detected_columns]
    split_automatically(
        manifest, sensors or selected, origin_columns, class_column, options.history
    )
    return [manifest]


def _add_reference_sensor(manifest: Manifest, table: Table, sensor_columns: list[str]) -> None:
    """Annotations are on the first sensor's clock, also if that sensor is not selected."""
    first_selected = table.columns.index(normalize_column_name(manifest.column_order[0]))
    earlier_columns = [name for name in table.columns[:first_selected] if name in sensor_columns]
    if not earlier_columns:
        return
    name = earlier_columns[0]
    # The timing cells of a sensor that is not selected are not parsed.
    if {f"{name}_offset", f"{name}_drift"}.isdisjoint(table.columns):
        manifest.column_order.insert(0, name)
        manifest.kinds[name] = infer_sensor_kind(
            name, table.sample_cells(table.columns.index(name))[:1]
        )


def _parse_rows(manifest: Manifest, table: Table, parser: RowParser) -> None:
    for ordinal, (row, cells) in enumerate(table.rows, start=1):
        try:
            manifest.clips.append(parser.parse(row, ordinal, cells))
        except (ValueError, OSError) as error:
            manifest.problems.append(Problem(row, str(error)))


def _describe_ignored_path_columns(manifest: Manifest, origin_columns: list[str]) -> list[str]:
    """A note for each column that seems to hold paths but is not a sensor."""
    notes = [
        f"The column {name!r} is taken as where each clip came from. If it is a sensor, rename it."
        for name in origin_columns
    ]
    first_cells = manifest.clips[0].extra if manifest.clips else {}
    for name, cell in first_cells.items():
        if name not in (*origin_columns, *RESERVED_COLUMNS) and _PATH_PATTERN.fullmatch(cell):
            notes.append(
                f"The column {name!r} is no sensor: {cell} is not taken as a recording. If it is "
                "one, list the column in modalities."
            )
    return notes


def _copy_video_column(uri: str, table: Table, sides: SideColumns) -> list[str]:
    """Copy the video column for each side modality that has no column and can use the video.

    Returns the names of those side modalities.
    """
    video_column = normalize_column_name(sides.video)
    if video_column not in table.columns:
        advice = suggest_name(video_column, table.columns)
        raise UserError(f"modalities: {uri} has no column for the video, {sides.video!r}.{advice}")
    names = [
        name
        for name, can_use_video in sides.from_video.items()
        if can_use_video and normalize_column_name(name) not in table.columns
    ]
    if not names:
        return []
    video_index = table.columns.index(video_column)
    for _, cells in table.rows:
        cells[:0] = [cells[video_index]] * len(names)
    table.columns[:0] = map(normalize_column_name, names)
    return names


def read_manifests_with_side_modalities(
    path: str, sides: SideColumns, options: SplitOptions | None = SplitOptions()
) -> list[Manifest]:
    """Read manifests whose modalities are the video and the side modalities that are present."""
    return read_manifests(path, (), [sides.video, *sides.from_video], sides, options)


def read_manifest(
    path: str, modalities: Sequence[str] | None = None, learned: Sequence[str] = (), part: str = ""
) -> Manifest:
    """One of ``read_manifests``: the only one, or the one named ``part``."""
    return select_split_manifest(
        read_manifests(path, modalities, learned, None, SplitOptions(part)), part
    )


def _infer_kinds(
    table: Table, sensors: Sequence[str], side_modalities: Collection[str]
) -> dict[str, SensorKind]:
    """A side modality's settings decide how its files are read, so they may be of any kinds."""
    kinds = {}
    for name in sensors:
        index = table.columns.index(normalize_column_name(name))
        cells = table.sample_cells(index)[:1]
        if name not in side_modalities:
            cells = list(dict.fromkeys(table.iterate_cells(index)))
        kinds[name] = infer_sensor_kind(name, cells)
    return kinds


def _select_modalities(
    uri: str,
    table: Table,
    sensor_columns: list[str],
    requested: Sequence[str] | None,
    learned: Sequence[str],
) -> list[str]:
    if requested is None and not sensor_columns:
        raise UserError(
            f"{uri}: no column names videos, directories of frames, time series or audio files"
        )
    usable_columns = set(table.columns).difference(RESERVED_COLUMNS)
    base_sensors = [name for name in learned if normalize_column_name(name) in usable_columns]
    learned_columns = set(map(normalize_column_name, learned))
    candidates = sensor_columns if requested is None else requested
    new_sensors = [
        name for name in candidates if normalize_column_name(name) not in learned_columns
    ]
    # If nothing is selected, the error names the model's first sensor.
    required = new_sensors if base_sensors or new_sensors else learned
    for name in required:
        if normalize_column_name(name) not in usable_columns:
            raise UserError(
                f"modalities: {uri} has no column for {name!r}. Its sensor columns are: "
                f"{', '.join(sensor_columns) or 'none'}.{suggest_name(name, sensor_columns)}"
            )
    return base_sensors + new_sensors
