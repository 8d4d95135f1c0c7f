"""The check of the sensors' clocks before training."""

from collections import Counter
from collections.abc import Callable

from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.row_timing import build_recording_span
from cm2ray.data.rows import Clip
from cm2ray.data.synchronization.activity_cache import open_activity_cache
from cm2ray.data.synchronization.comparison import (
    Comparison,
    PairComparer,
    list_unrelated_problems,
)
from cm2ray.data.synchronization.estimation import MIN_SECONDS
from cm2ray.data.synchronization.pairs import (
    Pair,
    format_clock,
    format_rows,
    list_pairs,
    move_range,
)
from cm2ray.data.timing import Clock
from cm2ray.errors import UserError
from cm2ray.signals.recordings import get_recording_metadata

_MAX_DEVIATION_SECONDS = 0.25
# After this many short pairs in a row, two sensors' smaller files are taken to be short too.
_MAX_SHORT_PAIR_COUNT = 4
_ADVICE = ", or turn this check off with sync=false"


def align_manifest(manifest: Manifest, prepare_cache: Callable[[], str | None]) -> list[Problem]:
    """Correct the clips whose sensors' clocks are clearly wrong, and return the unrelated pairs.

    What was corrected, and what could not be checked, is added to ``manifest.notes``.
    ``prepare_cache`` gives the directory for activity curves. It is called only if there are pairs.
    """
    clips = [clip for clip in manifest.clips if not _is_labelled_file(clip)]
    pairs = list_pairs(manifest, clips)
    if not pairs:
        return []
    with open_activity_cache(prepare_cache(), manifest.file_index) as cache:
        comparer = PairComparer(manifest, cache)
        comparisons = comparer.review_verdicts(_compare_long_pairs(pairs, comparer))
    _correct_clocks(manifest, comparisons)
    if undecided := [item for item in comparisons if item.estimate.verdict == "undecided"]:
        manifest.notes.append(
            f"The clocks of {len(undecided)} pair(s) of recordings could not be checked, and stay "
            f"as stated. In row {undecided[0].pair.clips[0].row}, {undecided[0].estimate.reason}."
        )
    return list_unrelated_problems(comparisons, _ADVICE)


def _is_labelled_file(clip: Clip) -> bool:
    return bool(clip.label) and not clip.annotations_uri and not clip.range_clocks


def _is_known_to_be_long(pair: Pair) -> bool:
    """Whether the rows show it, without opening a file."""
    for clip in pair.clips:
        span = clip.sources[pair.reference_sensor].span
        if clip.annotations_uri or (span.end or span.start) >= MIN_SECONDS:
            return True
    return False


def _sort_by_descending_size(pairs: list[Pair]) -> list[Pair]:
    metadata_by_uri, _ = get_recording_metadata({pair.reference_recording.uri for pair in pairs})
    sizes = {uri: metadata.size if metadata else 0 for uri, metadata in metadata_by_uri.items()}
    return sorted(pairs, key=lambda pair: sizes[pair.reference_recording.uri], reverse=True)


def _compare_long_pairs(pairs: list[Pair], comparer: PairComparer) -> list[Comparison]:
    """Of a manifest of short clips, only the largest few files are opened."""
    short_counts: Counter[tuple[str, str]] = Counter()
    comparisons = []
    for pair in _sort_by_descending_size(pairs):
        if short_counts[pair.sensors] >= _MAX_SHORT_PAIR_COUNT and not _is_known_to_be_long(pair):
            continue
        try:
            comparison = comparer.compare_pair(pair)
        except UserError, PermissionError:
            # The clip store reports this file, and applies the setting `unreadable` to it.
            continue
        if min(comparison.reference_seconds, comparison.seconds) < MIN_SECONDS:
            short_counts[pair.sensors] += 1
        else:
            short_counts[pair.sensors] = 0
            comparisons.append(comparison)
    return sorted(comparisons, key=lambda comparison: comparison.pair.clips[0].row)


def _apply_clock(clip: Clip, sensor: str, clock: Clock, file_seconds: float) -> None:
    """Each dictionary is replaced, because the manifests of a file's splits share them."""
    clip.sources = dict(clip.sources)
    source = clip.sources[sensor]
    if sensor not in clip.range_clocks:
        clocks = {**clip.clocks, sensor: clock}
        clip.clocks = {name: clocks[name] for name in clocks if any(clocks[name])}
        clip.sources[sensor] = source._replace(span=build_recording_span(clock))
    elif span := move_range(clip, sensor, clock, file_seconds):
        clip.range_clocks = {**clip.range_clocks, sensor: clock}
        clip.sources[sensor] = source._replace(span=span)
    else:
        del clip.sources[sensor]


def _correct_clocks(manifest: Manifest, comparisons: list[Comparison]) -> None:
    corrections = []
    incomplete_clips = []
    for comparison in comparisons:
        pair = comparison.pair
        estimate = comparison.estimate
        if estimate.clock is None or estimate.deviation_seconds <= _MAX_DEVIATION_SECONDS:
            continue
        clock = pair.convert_to_row_clock(estimate.clock)
        for clip in pair.clips:
            _apply_clock(clip, pair.sensor, clock, comparison.seconds)
        incomplete_clips += [clip for clip in pair.clips if pair.sensor not in clip.sources]
        corrections.append(f"{pair.sensor} in row {pair.clips[0].row} to {format_clock(clock)}")
    if corrections:
        manifest.notes.append(
            f"Corrected the clock of {len(corrections)} recording(s), such as {corrections[0]}. "
            "`cm2ray sync` lists them all, and sync=false turns this off."
        )
    if incomplete_clips:
        manifest.notes.append(
            f"A sensor is left out of {format_rows(incomplete_clips)}, where its corrected range "
            "is outside its file."
        )
