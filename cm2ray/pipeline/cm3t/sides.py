"""The steps that prepare a side modality's extractor and store its features for each clip."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cm2ray import storage
from cm2ray.data.settings import SideSettings
from cm2ray.data.side_alignment import SideRequest, get_speaker
from cm2ray.data.side_tables import find_table_channels
from cm2ray.errors import UserError
from cm2ray.model.metadata import ExtractorSpec, SideMetadata
from cm2ray.model.side_features import build_width_error
from cm2ray.model.side_networks import fetch_extractor
from cm2ray.networks import pretrained
from cm2ray.pipeline.cm3t.side_extraction import StoreSideFeatures
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.step import ClipFiles, ComputeStep, ReadResult, Step, StepResult, StepResults
from cm2ray.pipeline.steps.base_copy import BaseCopyStep
from cm2ray.pipeline.steps.store import raise_on_unreadable
from cm2ray.runtime.interface import MapOptions
from cm2ray.signals.readers import FeatureStore
from cm2ray.signals.recordings import ClipRef, Recording
from cm2ray.signals.series import Channel

_FEATURES_VERSION = 2


class ExtractorResult(StepResult):
    extractor: ExtractorSpec


@dataclass(frozen=True, eq=False)
class ExtractorStep(ComputeStep[ExtractorResult]):
    kind = "extractor"
    version = 2
    result_type = ExtractorResult

    context: Context
    side: str

    @property
    def title(self) -> str:
        source = self._settings.get_weights_source(self.side)
        return self.context.format_title(f"prepare {self.side} ({source or 'arrays'})")

    def get_cache_key_inputs(self) -> dict[str, object]:
        settings = self._settings
        inputs: dict[str, object] = {
            "of": [settings.infer_kind(self.side), settings.steps, settings.flow],
            "weights": self._uri and self.context.identify_weights(self._uri),
            "config": self._uri and self.context.identify_config_files(self._uri),
        }
        if self._channels:
            inputs["channels"] = self._channels
        return inputs

    def compute_result(self, results: StepResults) -> ExtractorResult:
        kind = self._settings.infer_kind(self.side)
        extractor, note = fetch_extractor(
            kind, self._uri, self._settings, self.context.weights, self._channels
        )
        return ExtractorResult(extractor=extractor, note=note)

    @property
    def _settings(self) -> SideSettings:
        return self.context.settings.get_side_settings(self.side)

    @cached_property
    def _channels(self) -> tuple[Channel, ...]:
        """Empty unless the side's files are tables."""
        if self._settings.infer_kind(self.side) != "array":
            return ()
        clips = self.context.dataset.select_clips(self.side, "train")
        return find_table_channels(clip.sources[self.side].recording for clip in clips)

    @cached_property
    def _uri(self) -> str:
        """Empty for arrays, which have no network."""
        source = self._settings.get_weights_source(self.side)
        return source and pretrained.locate_weights(source, pretrained.SAFETENSORS)


class SideAlignment(NamedTuple):
    """How training read a side, which prediction repeats. ``SideMetadata`` explains the fields."""

    from_video: bool
    by_speaker: bool


class SideFeatureResult(ReadResult):
    """``absent`` has the keys of the clips that turned out to have no signal or no transcript."""

    width: int
    absent: list[str]


@dataclass(frozen=True, eq=False)
class SideFeatureStep(ComputeStep[SideFeatureResult]):
    kind = "side"
    version = 3
    result_type = SideFeatureResult

    context: Context
    side: str

    def __post_init__(self) -> None:
        is_new_flow = self._side_kind == "flow" and not self.base_side
        if is_new_flow and self.context.settings.clip.frames < 2:
            raise UserError("clip.frames must be at least 2 for flow")

    @property
    def title(self) -> str:
        return self.context.format_title(f"store the features of {self.side}")

    @property
    def base_side(self) -> SideMetadata | None:
        """The base's side of this name, whose extractor is then used."""
        base = self.context.base
        return base.metadata.sides.get(self.side) if base else None

    @cached_property
    def alignment(self) -> SideAlignment:
        dataset = self.context.dataset
        clips = dataset.select_clips(self.side, "train")
        by_speaker = self._side_kind == "text" and any(
            get_speaker(clip, self.side) for clip in clips
        )
        return SideAlignment(self.side in dataset.manifest.from_video, by_speaker)

    def describe_extraction(self) -> list[object]:
        """What decides a clip's features, apart from the clip itself."""
        return [_FEATURES_VERSION, self.side, self._extractor_step, self._describe_sampling()]

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {
            "recipe": self.describe_extraction(),
            "clips": join_keys(self.context.dataset.distinct_refs[self.side]),
            "exclude": self.context.settings.unreadable == "exclude",
        }

    def get_data_dependencies(self) -> list[Step]:
        return [self.context.store_steps[self._video]]

    def get_extractor(self, results: StepResults) -> ExtractorSpec:
        if self.base_side:
            return self.base_side.extractor
        return results[self._extractor_step].extractor

    def get_reader(self, results: StepResults) -> FeatureStore:
        return self._locate_store(self.get_extractor(results), results[self].width)

    def locate_clip_files(self, results: StepResults) -> ClipFiles:
        store = self._locate_store(self.get_extractor(results), width=0)
        return ClipFiles(store.directory, self.side, self.context.dataset.distinct_refs[self.side])

    def compute_result(self, results: StepResults) -> SideFeatureResult:
        widths, errors = self._store_features(self.get_extractor(results))
        expected_width = self._choose_width(widths)
        for key, width in widths.items():
            if width not in (0, expected_width):
                errors[key] = str(build_width_error(width, expected_width))
        raise_on_unreadable(self.context, self.side, errors)
        absent = [key for key, width in widths.items() if not width]
        note = f"{len(self.context.dataset.distinct_refs[self.side]) - len(errors)} clips"
        if absent:
            content = "words" if self._side_kind == "text" else "a signal"
            note += f", {len(absent)} without {content}"
        if errors:
            note += f", {len(errors)} unreadable"
        return SideFeatureResult(width=expected_width, absent=absent, errors=errors, note=note)

    @property
    def _video(self) -> str:
        return self.context.dataset.manifest.modalities[0]

    @property
    def _side_kind(self) -> str:
        if self.base_side:
            return self.base_side.extractor.kind
        return self.context.settings.get_side_settings(self.side).infer_kind(self.side)

    @cached_property
    def _extractor_step(self) -> Step:
        if self.base_side and self.context.base:
            return BaseCopyStep(self.context, self.context.base)
        return ExtractorStep(self.context, self.side)

    def _describe_sampling(self) -> str | int:
        """Flow depends on the stored frames, and the other kinds on how many frames those span."""
        if self._side_kind == "flow":
            return self.context.get_signal(self._video).store_key
        clip = self.context.settings.clip
        return clip.frames * (clip.stride or 0)

    def _locate_store(self, extractor: ExtractorSpec, width: int) -> FeatureStore:
        description = extractor.model_dump(mode="json")
        key = storage.compute_digest([_FEATURES_VERSION, description, self._describe_sampling()])
        return FeatureStore(f"{self.context.workspace.cache}/sides/{key}", (extractor.steps, width))

    def _store_features(self, extractor: ExtractorSpec) -> tuple[dict[str, int], dict[str, str]]:
        context, side, video = self.context, self.side, self._video
        dataset = context.dataset
        clips = dataset.select_clips(side)
        files: dict[Recording, dict[SideRequest, ClipRef]] = {}
        for clip in clips:
            request = SideRequest.from_clip(clip, side, video)
            files.setdefault(request.source.recording, {})[request] = dataset.refs[side][clip.row]
        function = StoreSideFeatures(
            extractor,
            context.workspace.weights_directory,
            context.get_clip_store(context.get_signal(video)),
            {clip.sources[video]: dataset.refs[video][clip.row] for clip in clips},
            self._locate_store(extractor, width=0),
        )
        options = MapOptions(self.title, len(dataset.distinct_refs[side]), "network")
        batches = context.runtime.map_batches(function, list(files.values()), options)
        widths: dict[str, int] = {}
        errors: dict[str, str] = {}
        for batch_widths, batch_errors in batches:
            widths |= batch_widths
            errors |= batch_errors
        return widths, errors

    def _choose_width(self, widths: Mapping[str, int]) -> int:
        """The base's width, or else the most common one in train."""
        if self.base_side:
            return self.base_side.spec.width
        dataset = self.context.dataset
        refs = dataset.refs[self.side]
        keys = (refs[clip.row].key for clip in dataset.select_clips(self.side, "train"))
        counts = Counter(widths[key] for key in keys if widths.get(key))
        return max(counts, key=counts.__getitem__, default=0)
