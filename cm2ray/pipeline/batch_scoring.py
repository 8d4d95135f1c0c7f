"""``cm2ray score``: predictions for a manifest or a directory of recordings, as Parquet files."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from rich.console import Console

from cm2ray import storage
from cm2ray.config import load_settings
from cm2ray.data.listing import is_parquet_directory, list_clips
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.rows import Clip
from cm2ray.errors import UserError
from cm2ray.evaluation.segments import WindowSettings
from cm2ray.inference.evaluate import read_model_manifests
from cm2ray.inference.events import require_events
from cm2ray.inference.score_table import ScoreRequest
from cm2ray.inference.sliding_window import require_labels
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.model import Model, require_known_names
from cm2ray.model.serialization import is_export, read_inference_metadata
from cm2ray.pipeline import runtimes
from cm2ray.pipeline.lock import Lock
from cm2ray.pipeline.score_parts import inspect_parts, list_problems, plan_parts
from cm2ray.pipeline.workspace import validate_directory
from cm2ray.report import terminal
from cm2ray.report.spreadsheet import encode_parquet
from cm2ray.runtime.interface import MapContext, MapOptions, Runtime
from cm2ray.runtime.log import log_native_stderr, log_to_directory
from cm2ray.signals.recordings import Source, is_video
from cm2ray.signals.settings import Views
from cm2ray.signals.spans import WITH_VIDEO, Span

# Readers of Parquet directories skip the names that begin with an underscore.
_MARKER_FILE = "_cm2ray.json"
_SUCCESS_FILE = "_SUCCESS"
_ARCHIVE_DIRECTORY = "_previous"


class ScoreOptions(NamedTuple):
    """``sensor`` names the sensor of a directory's files. ``windows`` asks for segments."""

    sensor: str | None = None
    views: Views = Views()
    windows: WindowSettings | None = None
    exclude_unreadable: bool = False
    workers: int | None = None
    device: str = "auto"
    as_events: bool = False


@dataclass
class _ScoreParts:
    """A worker loads the model once. Only the parts' problems return to the driver."""

    model_directory: str
    output: str
    request: ScoreRequest
    model: Model | None = None

    def __call__(
        self, parts: Sequence[tuple[str, list[Clip]]], context: MapContext
    ) -> list[Problem]:
        if self.model is None:
            self.model = Model(self.model_directory, self.request.modalities, context.device)
        problems = []
        for name, clips in parts:
            table = self.request.build_table(self.model, clips)
            storage.write_bytes(f"{self.output}/{name}", encode_parquet(table))
            problems += list_problems(table)
            context.add_progress(len(clips))
        return problems


@dataclass(frozen=True)
class _ScoringJob:
    function: _ScoreParts
    options: ScoreOptions
    runtime: Runtime
    lock: Lock
    console: Console

    def score_parts(self, parts: Mapping[str, list[Clip]]) -> tuple[int, list[Problem]]:
        """Score the missing parts. Returns their count, and the problems in all parts."""
        output = self.function.output
        stored_problems, superseded_names = inspect_parts(output, parts.keys())
        pending_parts = []
        problems = []
        for name, clips in parts.items():
            part_problems = stored_problems.get(name)
            # What kept a file from being read, such as its permissions, may have changed.
            if part_problems is None or (part_problems and not self.options.exclude_unreadable):
                pending_parts.append((name, clips))
            else:
                problems += part_problems
        if not pending_parts:
            self._archive_parts(superseded_names)
            return 0, problems
        # Ray's C++ code reports an error for each of Ray Data's actor pools, where there is none.
        with log_to_directory(f"{output}/_logs"), log_native_stderr(), self.runtime:
            # The earlier result stays as it is if the cluster cannot run this request.
            self.runtime.start()
            self._archive_parts(superseded_names)
            clip_count = sum(len(clips) for _, clips in pending_parts)
            options = MapOptions("score", clip_count, "model", self.options.workers)
            for batch_problems in self.runtime.map_batches(self.function, pending_parts, options):
                self.lock.require_ownership()
                problems += batch_problems
        return len(pending_parts), problems

    def _archive_parts(self, names: Sequence[str]) -> None:
        """This precedes the first new part, so the output never mixes two requests."""
        output = self.function.output
        self.lock.require_ownership()
        archive = f"{output}/{_ARCHIVE_DIRECTORY}/{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
        # All copies precede the first removal, so a kill leaves one complete set.
        for name in names:
            storage.copy(f"{output}/{name}", f"{archive}/{name}")
        storage.remove(f"{output}/{_SUCCESS_FILE}")
        for name in names:
            storage.remove(f"{output}/{name}")
        if names:
            self.console.print(f"Moved {len(names)} superseded or corrupt part(s) to {archive}")


def score_source(model: str, source: str, output: str, options: ScoreOptions) -> None:
    """``source`` is a manifest, or a directory of videos."""
    model, source, output = map(storage.resolve_uri, (model, source, output))
    console = terminal.create_console(sys.stdout)
    runtime = _create_runtime(model, source, output, options, console)
    metadata = read_inference_metadata(model)
    manifest = _read_clips(source, metadata, options.sensor)
    if options.windows:
        _require_entire_recordings(manifest, metadata, options.windows)
    if options.as_events:
        require_events(metadata)
    validate_directory(output, "--out", _MARKER_FILE, "`cm2ray score`")
    request = ScoreRequest(manifest.modalities, options.views, options.windows, options.as_events)
    parts = plan_parts(manifest, metadata, request)
    for note in manifest.notes:
        console.print(note)
    console.print(f"{len(manifest.clips)} clips of {', '.join(manifest.modalities)}")

    storage.write_json(f"{output}/{_MARKER_FILE}", {"made_by": "cm2ray score"})
    with Lock({"--out": output}) as lock:
        job = _ScoringJob(_ScoreParts(model, output, request), options, runtime, lock, console)
        new_count, problems = job.score_parts(parts)
        if not options.exclude_unreadable:
            advice = f"\nThe other clips are scored in {output}. --exclude-unreadable accepts that."
            manifest.raise_on_problems(problems, advice)
        lock.require_ownership()
        storage.write_bytes(f"{output}/{_SUCCESS_FILE}", b"")
    summary = f"{output}: {len(parts)} Parquet file(s), {new_count} new."
    if problems:
        summary += f" {len(problems)} clip(s) have an error."
    console.print(summary)


def _create_runtime(
    model: str, source: str, output: str, options: ScoreOptions, console: Console
) -> Runtime:
    """A recipe validates the options, and supplies the defaults of the runtime's other settings."""
    overrides = {
        "manifest": source,
        "output": output,
        "workers": options.workers,
        "device": "cpu" if options.device == "auto" and is_export(model) else options.device,
    }
    settings = runtimes.build_runtime_settings(load_settings("laptop", overrides))
    shared_files = {
        "MODEL": model,
        "MANIFEST": source,
        "--out": f"{output}/{_MARKER_FILE}",
    }
    return runtimes.create_runtime(settings, console, shared_files, f"{output}/_ray")


def _read_clips(source: str, metadata: ModelMetadata, sensor: str | None) -> Manifest:
    if not (storage.exists(source) or is_parquet_directory(source, metadata.kinds, sensor)):
        return _list_directory(source, metadata, sensor)
    if is_video(source):
        raise UserError(f"{source} is a video. Use `cm2ray predict`, or give its directory")
    if sensor:
        raise UserError(
            "--sensor is for a directory of recordings; a manifest's columns name theirs"
        )
    [manifest] = read_model_manifests(metadata, source, None)
    manifest.raise_on_problems(manifest.problems)
    return manifest


def _list_directory(directory: str, metadata: ModelMetadata, sensor: str | None) -> Manifest:
    require_known_names([sensor] if sensor else [], list(metadata.signals))
    manifest = list_clips(directory, metadata.kinds, sensor)
    for name, side in metadata.sides.items():
        if not side.from_video:
            manifest.notes.append(f"These predictions are without {name}, which needs a manifest.")
            continue
        manifest.modalities.append(name)
        for clip in manifest.clips:
            clip.sources[name] = Source(clip.sources[manifest.modalities[0]].recording, WITH_VIDEO)
    return manifest


def _require_entire_recordings(
    manifest: Manifest, metadata: ModelMetadata, windows: WindowSettings
) -> None:
    require_labels(metadata)
    metadata.get_window_lengths(windows)
    manifest.raise_on_problems(
        Problem(clip.row, "timelines and events take whole recordings, and this row has a range")
        for clip in manifest.clips
        if not _is_entire_recording(clip, metadata)
    )


def _is_entire_recording(clip: Clip, metadata: ModelMetadata) -> bool:
    """A sensor may have an offset or a drift, unless side modalities must follow it."""
    if metadata.sides and clip.clocks:
        return False
    spans = (source.span for name, source in clip.sources.items() if name not in clip.clocks)
    return all(span in (Span(), WITH_VIDEO) for span in spans)
