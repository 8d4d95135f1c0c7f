"""Finding the columns of a manifest that hold a sensor's recordings."""

from collections.abc import Callable, Collection

from cm2ray import storage
from cm2ray.data.rows import RESERVED_COLUMNS
from cm2ray.signals.kinds import TEXT_SERIES_SUFFIXES, get_file_kind, has_name_token
from cm2ray.signals.recordings import is_video, list_recording_files
from cm2ray.signals.series_reading import holds_other_text
from cm2ray.signals.table import Table

COMMON_SENSORS = ("rgb", "ir", "depth", "video")

# Tables under these names describe a clip. A sensor made of them could leak the target.
_NON_SENSOR_NAME_PATTERN = (
    "annotations?|labels?|targets?|gt|truth|groundtruth|segments|text|transcripts?|transcriptions?|"
    "subtitles?|captions?|srt|notes?|comments?|descriptions?|readme|meta|metadata|calib|"
    "calibration|intrinsics|extrinsics|timestamps"
)
_SNIFFED_FILE_COUNT = 3


def names_description(name: str) -> bool:
    """Whether the tables under ``name`` are labels, notes or the like."""
    return has_name_token(name, _NON_SENSOR_NAME_PATTERN)


def _may_be_path(cell: str) -> bool:
    return len(cell) < 255 and ("://" not in cell or storage.is_remote(cell))


def _sample_paths(table: Table) -> dict[str, list[str]]:
    return {
        name: list(filter(_may_be_path, table.sample_cells(index)))
        for index, name in enumerate(table.columns)
        if name and name not in RESERVED_COLUMNS
    }


def find_video_columns(table: Table, resolve: Callable[[str], str]) -> list[str]:
    """The columns of videos or directories of frames, including those read for their audio."""
    paths = _sample_paths(table)
    file_cells = {
        name: [cell for cell in cells if get_file_kind(cell) == "video"]
        for name, cells in paths.items()
    }
    clip_directories = {
        storage.get_parent(resolve(cell)) for cells in file_cells.values() for cell in cells
    }

    def holds_videos(name: str) -> bool:
        if file_cells[name]:
            return True
        if name in COMMON_SENSORS and table.sample_cells(table.columns.index(name)):
            return True
        for cell in dict.fromkeys(paths[name]):
            if get_file_kind(cell):
                continue
            if uri := next(iter(list_recording_files(resolve(cell))), None):
                # A column such as `session` may name the directory of another column's videos.
                return not (is_video(uri) and storage.get_parent(uri) in clip_directories)
        return False

    return list(filter(holds_videos, paths))


def _holds_series(cells: list[str], resolve: Callable[[str], str]) -> bool:
    """A text file may be a transcript or a list of labels, so the first files are inspected."""
    if not all(cell.lower().endswith(TEXT_SERIES_SUFFIXES) for cell in cells):
        return True
    uris = list(dict.fromkeys(map(resolve, cells)))[:_SNIFFED_FILE_COUNT]
    existing_uris = [
        uri for uri in uris if (metadata := storage.get_metadata(uri)) and metadata.size
    ]
    if existing_uris:
        return not all(map(holds_other_text, existing_uris))
    # Missing tables are reported with their rows, but a missing .txt file could be anything.
    return not cells[0].lower().endswith(".txt")


def find_sensor_columns(
    table: Table, video_columns: Collection[str], resolve: Callable[[str], str]
) -> list[str]:
    """``video_columns`` and the columns of tables, arrays and audio files, in the table's order."""

    def holds_sensor(name: str, cells: list[str]) -> bool:
        if name in video_columns:
            return True
        file_cells = [cell for cell in cells if get_file_kind(cell)]
        if 2 * len(file_cells) <= len(cells):
            return False
        if get_file_kind(file_cells[0]) == "audio":
            return True
        return not names_description(name) and _holds_series(file_cells, resolve)

    return [name for name, cells in _sample_paths(table).items() if holds_sensor(name, cells)]
