"""``cm2ray sync``: estimating every pair of a manifest, and writing the clocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cm2ray.data.manifest import Manifest
from cm2ray.data.manifest_reading import read_manifests
from cm2ray.data.synchronization.activity_cache import open_activity_cache
from cm2ray.data.synchronization.comparison import (
    Comparison,
    PairComparer,
    list_unrelated_problems,
)
from cm2ray.data.synchronization.pairs import (
    format_clock,
    format_rows,
    get_clock,
    list_pairs,
    move_range,
)
from cm2ray.data.synchronization.rewriting import ManifestEditor
from cm2ray.data.timing import Clock
from cm2ray.errors import UserError, prefix_user_errors


def _get_row_clock(comparison: Comparison) -> Clock | None:
    """The clock that the pair's rows should state, if it was found."""
    pair = comparison.pair
    if comparison.estimate.clock is None:
        return None
    if comparison.estimate.clock == pair.stated_clock:
        return get_clock(pair.clips[0], pair.sensor)
    return pair.convert_to_row_clock(comparison.estimate.clock)


@dataclass
class SyncResult:
    manifest: Manifest
    comparisons: list[Comparison]

    def format_lines(self) -> list[str]:
        lines = []
        for comparison in self.comparisons:
            pair = comparison.pair
            estimate = comparison.estimate
            details = estimate.reason
            if clock := _get_row_clock(comparison):
                details = f"{format_clock(clock)} (correlation {estimate.coefficient:.2f})"
            subject = f"{format_rows(pair.clips)}: {pair.sensor} against {pair.reference_sensor}"
            lines.append(f"{subject}: {estimate.verdict}, {details}")
        return lines

    def as_json(self) -> dict[str, Any]:
        entries = []
        for comparison in self.comparisons:
            clock = _get_row_clock(comparison)
            entry = {
                "rows": [clip.row for clip in comparison.pair.clips],
                "sensor": comparison.pair.sensor,
                "reference": comparison.pair.reference_sensor,
                "verdict": comparison.estimate.verdict,
                "offset": clock.offset if clock else None,
                "drift": clock.drift if clock else None,
                "correlation": comparison.estimate.coefficient,
                "reason": comparison.estimate.reason,
            }
            entries.append(entry)
        return {"pairs": entries}

    def save(self, path: str, force: bool) -> list[str]:
        """Returns the warnings. Raises ``UserError`` before writing if a pair is unrelated."""
        problems = list_unrelated_problems(self.comparisons)
        self.manifest.raise_on_problems(problems, f"\nNothing was written to {path}.")
        editor = ManifestEditor(self.manifest)
        for sensor in self.manifest.column_order[1:]:
            editor.add_clock_columns(sensor)
        warnings = []
        for comparison in self.comparisons:
            warnings += _write_clock(editor, comparison)
        editor.save(path, force)
        return warnings


def _write_clock(editor: ManifestEditor, comparison: Comparison) -> list[str]:
    """Returns the warnings."""
    pair = comparison.pair
    sensor = pair.sensor
    clock = _get_row_clock(comparison)
    if clock is None:
        reason = comparison.estimate.reason
        return [f"{format_rows(pair.clips)}: {sensor} keeps its cells, because {reason}"]
    outside_clips = []
    for clip in pair.clips:
        if clock == get_clock(clip, sensor):
            editor.fill_empty_clock_cells(clip.row, sensor)
            continue
        editor.set_clock(clip.row, sensor, clock)
        if sensor in clip.range_clocks and not move_range(clip, sensor, clock, comparison.seconds):
            editor.remove_sensor(clip.row, sensor)
            outside_clips.append(clip)
    if outside_clips:
        rows = format_rows(outside_clips)
        return [f"{rows}: {sensor} is left out, because its corrected range is outside its file"]
    return []


def synchronize_manifest(path: str, update_progress: Callable[[int, int, str], None]) -> SyncResult:
    """``update_progress`` gets the number of finished pairs, that of all pairs, and a note."""
    [manifest] = read_manifests(path, options=None)
    manifest.raise_on_problems(manifest.problems)
    pairs = list_pairs(manifest, manifest.clips)
    if not pairs:
        raise UserError(
            f"{manifest.uri}: no row has two sensors in different files that are entire "
            "recordings or share the columns start and end"
        )
    with open_activity_cache(None, manifest.file_index) as cache:
        comparer = PairComparer(manifest, cache)
        comparisons = []
        for pair in pairs:
            with prefix_user_errors(f"{manifest.uri}: {format_rows(pair.clips)}"):
                comparisons.append(comparer.compare_pair(pair))
            update_progress(len(comparisons), len(pairs), "")
        return SyncResult(manifest, comparer.review_verdicts(comparisons))
