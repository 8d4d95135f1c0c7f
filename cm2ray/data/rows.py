"""One row of a manifest: its cells as a clip, with a file and a range for each sensor."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from cm2ray.data.annotations.locations import join_tier, split_tier
from cm2ray.data.labels import FORMULA_ERRORS, normalize_text
from cm2ray.data.row_timing import TimingParser
from cm2ray.data.timing import Clock, Window
from cm2ray.signals.recordings import Recording, Source
from cm2ray.signals.table import Table

RESERVED_COLUMNS = ("clip_id", "label", "annotations", "split", "subject", "start", "end", "fps")


@dataclass(slots=True)
class Clip:
    """One row. An empty ``label`` means unlabelled; ``sources`` lacks the missing sensors.

    A row that is an entire recording may have an ``annotations_uri``, and ``clocks`` for those of
    its sensors that have an offset or a drift. Such a row becomes a clip for each ``window``.

    ``range_clocks`` has each sensor that takes the row's shared range in seconds, with the clock
    that its span already includes. ``own_range_sensors`` have their own range, or one in frames.
    """

    row: int
    clip_id: str
    label: str
    split: str
    subject: str
    sources: dict[str, Source]
    extra: dict[str, str]
    annotations_uri: str = ""
    clocks: Mapping[str, Clock] = field(default_factory=dict)
    window: Window | None = None
    range_clocks: Mapping[str, Clock] = field(default_factory=dict)
    own_range_sensors: tuple[str, ...] = ()

    @property
    def is_ignored(self) -> bool:
        return self.window is not None and self.window.is_ignored

    @property
    def manifest_row(self) -> int:
        """The row to name in messages. A window's ``row`` only identifies it."""
        return self.window.row if self.window else self.row


class RowParser:
    """``columns`` maps sensors to columns. Ranges are read only for ``selected_sensors``.

    CM3T's ``side_modalities`` take no shared range or frame rate, since they follow their video.
    ``own_rate_sensors`` take the shared range, but not the shared frame rate.
    """

    def __init__(
        self,
        table: Table,
        columns: dict[str, str],
        selected_sensors: Collection[str],
        resolve: Callable[[str], str],
        side_modalities: Collection[str] = (),
        own_rate_sensors: Collection[str] = (),
    ) -> None:
        self._table = table
        self._columns = columns
        self._resolve = resolve
        self._selected_sensors = selected_sensors
        self._timing_parser = TimingParser(
            table,
            list(columns.values()),
            side_columns={columns[name] for name in side_modalities},
            own_rate_columns={columns[name] for name in own_rate_sensors},
        )
        range_columns = self._timing_parser.range_columns
        parsed_columns = {"", *RESERVED_COLUMNS, *columns.values(), *range_columns} - {"split"}
        self._extra_columns = [name for name in table.columns if name not in parsed_columns]
        selected_columns = [columns[sensor] for sensor in selected_sensors]
        for name in self._extra_columns:
            self._timing_parser.reject_misnamed_range(name, selected_columns)

    @property
    def target_columns(self) -> set[str]:
        """The columns that a task can take its targets from."""
        return {"label", *self._extra_columns}

    def parse(self, row: int, ordinal: int, cells: list[str]) -> Clip:
        header = self._table.columns
        if len(cells) > len(header):
            raise ValueError(
                f"it has {len(cells)} cells but the header has {len(header)}; "
                "put quotation marks around a value that contains the separator"
            )
        record = dict(zip(header, cells, strict=True))
        sources = {}
        clocks = {}
        range_clocks = {}
        own_range_sensors = []
        for name, column in self._columns.items():
            if not record[column]:
                continue
            location = self._resolve(record[column])
            timing = self._timing_parser.parse_timing(
                record, column, name in self._selected_sensors
            )
            recording = Recording.from_location(location, timing.fps, column)
            sources[name] = Source(recording, timing.span)
            if timing.scope == "shared_range":
                range_clocks[name] = timing.clock
            elif timing.scope == "own_range":
                own_range_sensors.append(name)
            elif any(timing.clock):
                clocks[name] = timing.clock
        if not sources:
            raise ValueError("it names no file for any sensor")
        label = record.get("label", "")
        if label in FORMULA_ERRORS:
            raise ValueError(f"label is {label}, the error of a spreadsheet's formula")
        return Clip(
            row=row,
            clip_id=record.get("clip_id") or f"clip-{ordinal}",
            label=normalize_text(label),
            split="train",
            subject=normalize_text(record.get("subject", "")),
            sources=sources,
            extra={name: record[name] for name in self._extra_columns},
            clocks=clocks,
            range_clocks=range_clocks,
            own_range_sensors=tuple(own_range_sensors),
            annotations_uri=self._parse_annotations_uri(record),
        )

    def _parse_annotations_uri(self, record: dict[str, str]) -> str:
        if not (cell := record.get("annotations")):
            return ""
        for name in ("label", *self._timing_parser.list_bound_columns()):
            if record.get(name):
                raise ValueError(
                    f"annotations and {name} are both set. A row with annotations is an entire "
                    f"recording, whose labels and ranges are in that file; leave {name} empty"
                )
        path, tier = split_tier(cell)
        return join_tier(self._resolve(path), tier)
