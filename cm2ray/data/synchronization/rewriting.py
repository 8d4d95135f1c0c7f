"""A manifest's table with new clocks, ready to be saved in another directory."""

import posixpath

from cm2ray import storage
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.manifest import Manifest
from cm2ray.data.rows import RESERVED_COLUMNS
from cm2ray.data.timing import Clock
from cm2ray.signals.csv_format import looks_like_path
from cm2ray.signals.numbers import DecimalMarks
from cm2ray.signals.table import read_table

_TIME_SUFFIXES = ("start", "end", "offset", "drift", "fps", "sample_rate")
_MAX_PATH_LENGTH = 255


def _is_relative(cell: str) -> bool:
    return "://" not in cell and not posixpath.isabs(cell) and not cell.startswith("~")


class ManifestEditor:
    """Rows have the numbers that ``Clip.row`` has. Cells that are not set stay as they are."""

    def __init__(self, manifest: Manifest) -> None:
        self._sensors = manifest.modalities
        self._directory = storage.get_real_parent(manifest.uri)
        self._table = read_table(manifest.uri, {*RESERVED_COLUMNS, *self._sensors})
        self._columns: list[str] = []
        for index, name in enumerate(self._table.columns, start=1):
            # Only columns without a header can repeat a name.
            self._columns.append(f"column_{index}" if name in self._columns else name)
        self._records = {
            row: dict(zip(self._columns, cells, strict=True)) for row, cells in self._table.rows
        }
        time_columns = {name for name in self._columns if name.endswith(_TIME_SUFFIXES)}
        marks = DecimalMarks.from_table(self._table, time_columns).get_marks(time_columns)
        # A second decimal mark would make a cell such as 1,250 ambiguous.
        self._decimal_mark = "," if marks == {","} else "."

    def add_clock_columns(self, sensor: str) -> None:
        for name in (f"{sensor}_offset", f"{sensor}_drift"):
            if name not in self._columns:
                self._columns.append(name)

    def set_clock(self, row: int, sensor: str, clock: Clock) -> None:
        self._records[row][f"{sensor}_offset"] = self._format_number(clock.offset)
        self._records[row][f"{sensor}_drift"] = self._format_number(clock.drift)

    def fill_empty_clock_cells(self, row: int, sensor: str) -> None:
        record = self._records[row]
        for name in (f"{sensor}_offset", f"{sensor}_drift"):
            record[name] = record.get(name) or "0"

    def remove_sensor(self, row: int, sensor: str) -> None:
        self._records[row][sensor] = ""

    def save(self, path: str, force: bool) -> None:
        path_columns = []
        if storage.get_real_parent(storage.resolve_uri(path)) != self._directory:
            path_columns = list(filter(self._has_relative_paths, filter(None, self._table.columns)))
        rows = []
        for record in self._records.values():
            uris = {name: self._resolve(record[name]) for name in path_columns if record[name]}
            rows.append(record | uris)
        ManifestBuilder(self._columns, path_columns, rows).save(path, force)

    def _format_number(self, number: float) -> str:
        text = f"{number:.7f}".rstrip("0").removesuffix(".")
        return text.replace(".", self._decimal_mark)

    def _resolve(self, cell: str) -> str:
        return storage.resolve_uri(cell.replace("\\", "/"), self._directory)

    def _has_relative_paths(self, column: str) -> bool:
        """A column that is no sensor, such as one of transcripts, must name existing files."""
        index = self._table.columns.index(column)
        if column in (*self._sensors, "annotations"):
            return any(map(_is_relative, filter(None, self._table.iterate_cells(index))))
        if column in RESERVED_COLUMNS:
            return False
        return any(map(self._names_existing_file, self._table.sample_cells(index)))

    def _names_existing_file(self, cell: str) -> bool:
        may_be_path = len(cell.encode()) < _MAX_PATH_LENGTH and looks_like_path(cell)
        return may_be_path and _is_relative(cell) and storage.exists(self._resolve(cell))
