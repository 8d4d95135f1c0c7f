"""What differs between two tables of rows. A row is identified by its files, not its position."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa

from cm2ray.pipeline.dataset_loading import pause_garbage_collection
from cm2ray.pipeline.run_record import DataChanges, RowChange

_EXAMPLE_COUNT = 3
_HELD_OUT_SPLITS = {"val", "test"}
# Rows are paired by the first of these keys that is equal. So a renamed file is no change.
_MATCHING_KEYS = (
    attrgetter("fingerprints", "ranges", "split", "label"),
    attrgetter("fingerprints", "ranges", "files"),
    attrgetter("files", "ranges"),
    attrgetter("fingerprints", "ranges"),
)


class _Row(NamedTuple):
    split: str
    label: str
    files: tuple[str, ...]
    ranges: tuple[str, ...]
    fingerprints: tuple[str, ...]

    def describe_source(self, index: int) -> str:
        return f"{self.files[index]} {self.ranges[index]}".strip()

    def describe(self) -> str:
        index = next((index for index, file in enumerate(self.files) if file), 0)
        return self.describe_source(index)


class _Difference(NamedTuple):
    split: str
    kind: str
    new_split: str | None
    example: str


def compare_rows(old_table: pa.Table, new_table: pa.Table, baseline: str) -> DataChanges | None:
    """``None`` if the rows are the same. ``baseline`` describes the run that had the old ones."""
    if old_table.equals(new_table):
        return None
    old_modalities = _list_modalities(old_table)
    new_modalities = _list_modalities(new_table)
    # The choice of sensors is a setting, so only the sensors of both runs are compared.
    shared_modalities = [name for name in new_modalities if name in old_modalities]
    examples: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    with pause_garbage_collection():
        old_rows = _list_rows(old_table, shared_modalities or old_modalities)
        new_rows = _list_rows(new_table, shared_modalities or new_modalities)
        for split, kind, new_split, example in _iterate_differences(old_rows, new_rows):
            examples[split, kind, new_split].append(example)
    changes = [
        RowChange(
            split=split,
            kind=kind,
            new_split=new_split,
            count=len(names),
            examples=names[:_EXAMPLE_COUNT],
        )
        for (split, kind, new_split), names in sorted(examples.items())
    ]
    if not changes:
        return None
    splits = {split for change in changes for split in (change.split, change.new_split)}
    return DataChanges(baseline=baseline, rows=changes, comparable=not splits & _HELD_OUT_SPLITS)


def _list_modalities(table: pa.Table) -> list[str]:
    return [name.removesuffix("_file") for name in table.column_names if name.endswith("_file")]


def _list_rows(table: pa.Table, modalities: Sequence[str]) -> list[_Row]:
    columns = table.to_pydict()
    sources = [
        zip(*(columns[f"{name}_{suffix}"] for name in modalities), strict=True)
        for suffix in ("file", "range", "fingerprint")
    ]
    return list(map(_Row, columns["split"], columns["label"], *sources, strict=True))


def _iterate_differences(old_rows: list[_Row], new_rows: list[_Row]) -> Iterator[_Difference]:
    for get_key in _MATCHING_KEYS:
        pairs, old_rows, new_rows = _pair_rows(old_rows, new_rows, get_key)
        for old_row, new_row in pairs:
            if old_row != new_row:
                yield from _compare_pair(old_row, new_row)
    for row in old_rows:
        yield _Difference(row.split, "removed", None, row.describe())
    for row in new_rows:
        yield _Difference(row.split, "added", None, row.describe())


def _pair_rows(
    old_rows: list[_Row], new_rows: list[_Row], get_key: Callable[[_Row], Hashable]
) -> tuple[list[tuple[_Row, _Row]], list[_Row], list[_Row]]:
    """The pairs with an equal key, then the old and the new rows that are in no pair."""
    candidates: dict[Hashable, list[_Row]] = defaultdict(list)
    for row in old_rows:
        candidates[get_key(row)].append(row)
    pairs = []
    unpaired_new_rows = []
    for row in new_rows:
        if matches := candidates.get(get_key(row)):
            pairs.append((matches.pop(), row))
        else:
            unpaired_new_rows.append(row)
    unpaired_old_rows = [row for rows in candidates.values() for row in rows]
    return pairs, unpaired_old_rows, unpaired_new_rows


def _compare_pair(old_row: _Row, new_row: _Row) -> Iterator[_Difference]:
    if old_row.split != new_row.split:
        yield _Difference(old_row.split, "moved", new_row.split, new_row.describe())
    if old_row.label != new_row.label:
        example = f"{new_row.describe()} from {old_row.label!r} to {new_row.label!r}"
        yield _Difference(old_row.split, "relabelled", None, example)
    fingerprints = zip(old_row.fingerprints, new_row.fingerprints, strict=True)
    for index, (old_fingerprint, new_fingerprint) in enumerate(fingerprints):
        if old_fingerprint != new_fingerprint:
            yield _Difference(old_row.split, "modified", None, new_row.describe_source(index))
            return
