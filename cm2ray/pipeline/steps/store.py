"""The step that decodes one sensor's clips into the clip store."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cm2ray.data import rules
from cm2ray.pipeline.clip_storing import ClipStatus, RecordingClips, StoreRecordings, StoreResult
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import EXCLUDE_ADVICE, join_keys
from cm2ray.pipeline.step import ClipFiles, ComputeStep, ReadResult, Step, StepResults
from cm2ray.runtime.interface import MapOptions
from cm2ray.signals.recordings import Source, group_by_recording


@dataclass(frozen=True, eq=False)
class StoreStep(ComputeStep[StoreResult]):
    kind = "store"
    version = 2
    result_type = StoreResult
    runs_first = True

    context: Context
    sensor: str

    @property
    def title(self) -> str:
        return self.context.format_title(f"store {self.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {
            "store": self.context.get_signal(self.sensor).store_key,
            "clips": join_keys(self.context.dataset.distinct_refs[self.sensor]),
            "exclude": self.context.settings.unreadable == "exclude",
            "base": self.context.get_base_signal(self.sensor),
        }

    def locate_clip_files(self, results: StepResults) -> ClipFiles:
        store = self.context.get_clip_store(self.context.get_signal(self.sensor))
        refs = self.context.dataset.distinct_refs[self.sensor]
        return ClipFiles(store.directory, self.sensor, refs)

    def compute_result(self, results: StepResults) -> StoreResult:
        statuses = self._store_clips()
        errors = {status.key: status.error for status in statuses if status.error}
        stored = [status for status in statuses if not status.error]
        errors |= self._find_encoding_errors(stored)
        raise_on_unreadable(self.context, self.sensor, errors)
        note = f"{len(statuses) - len(errors)} clips"
        if errors:
            note += f", {len(errors)} unreadable"
        return StoreResult(
            seconds={clip.key: clip.seconds for clip in stored if clip.seconds},
            idle_states={clip.key: clip.idle_state for clip in stored if clip.idle_state},
            warnings={clip.key: clip.warning for clip in stored if clip.warning},
            errors=errors,
            note=note,
        )

    def _store_clips(self) -> list[ClipStatus]:
        context, sensor = self.context, self.sensor
        clips = context.dataset.select_clips(sensor)
        refs = {clip.sources[sensor]: context.dataset.refs[sensor][clip.row] for clip in clips}
        recordings: list[RecordingClips] = [
            (recording, {span: refs[Source(recording, span)] for span in spans})
            for recording, spans in group_by_recording(refs).items()
        ]
        store = context.get_clip_store(context.get_signal(sensor))
        function = StoreRecordings(store, is_fitted=context.get_base_signal(sensor) is not None)
        options = MapOptions(f"store {sensor}", len(refs), "decoding")
        batches = context.runtime.map_batches(function, recordings, options)
        statuses = [status for batch in batches for status in batch]
        assert len(statuses) == len(refs), f"stored {len(statuses)} of {len(refs)} clips"
        return statuses

    def _find_encoding_errors(self, stored: Sequence[ClipStatus]) -> dict[str, str]:
        """The clips of a new sensor that are not encoded like most of its training clips."""
        if self.context.get_base_signal(self.sensor) or not stored:
            return {}
        encodings = {clip.key: clip.encoding for clip in stored}
        train_refs = self.context.dataset.select_training_refs(self.sensor)
        train_encodings = [encodings[ref.key] for ref in train_refs if ref.key in encodings]
        [(expected, _)] = Counter(train_encodings or encodings.values()).most_common(1)
        signal = self.context.get_signal(self.sensor)
        errors = {
            encoding: signal.describe_encoding_mismatch(self.sensor, encoding, expected)
            for encoding in set(encodings.values())
        }
        return {key: errors[encoding] for key, encoding in encodings.items() if errors[encoding]}


def raise_on_unreadable(context: Context, modality: str, errors: Mapping[str, str]) -> None:
    """Under ``unreadable=stop``, raise with the rows of ``errors``, which is keyed by clip key."""
    if context.settings.unreadable == "exclude":
        return
    dataset = context.dataset
    refs = dataset.refs[modality]
    problems = (
        rules.build_unreadable_problem(clip, modality, errors[refs[clip.row].key])
        for clip in dataset.select_clips(modality)
        if refs[clip.row].key in errors
    )
    dataset.manifest.raise_on_problems(problems, EXCLUDE_ADVICE)


def describe_recording_warnings(context: Context, results: StepResults) -> list[str]:
    dataset = context.dataset
    warnings = []
    for sensor, step in context.store_steps.items():
        if warnings_by_key := results[step].warnings:
            for clip in dataset.select_clips(sensor):
                if warning := warnings_by_key.get(dataset.refs[sensor][clip.row].key):
                    warnings.append((clip, sensor, warning))
    return rules.summarize_recording_warnings(warnings)


def exclude_unreadable(context: Context, steps: Mapping[str, Step[ReadResult]]) -> Context:
    """Run each modality's step now, because later keys list only the clips that are used."""
    if context.settings.unreadable == "stop" or not steps:
        return context
    results = context.graph.run_steps(list(steps.values()))
    errors = {name: results[step].errors for name, step in steps.items()}
    return replace(context, dataset=context.dataset.exclude_clips(errors))


def plan_stores(context: Context, sensors: Sequence[str]) -> Context:
    """``context`` with its ``store_steps``, and without the clips that those exclude."""
    steps = {name: StoreStep(context.apply_sensor_settings(name), name) for name in sensors}
    return replace(exclude_unreadable(context, steps), store_steps=steps)
