"""The step that fits a new sensor's normalization and its patch count to its training clips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from cm2ray.errors import UserError
from cm2ray.networks.settings import Architecture, CompactArchitecture, EncoderSpec
from cm2ray.networks.tokens import choose_patch_fraction
from cm2ray.pipeline.cm2net.initial_weights import BackboneResult
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, StepResults
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.signal import Signal
from cm2ray.signals.stored_clip import StoredClip

_VIDEO_SAMPLE_SIZE = 128
# These clips are small, and a channel may change only in a rare class.
_SERIES_SAMPLE_SIZE = 1024


def select_profile_refs(context: Context, sensor: str) -> list[ClipRef]:
    """The sample of training clips that a sensor's statistics come from."""
    is_video = context.dataset.manifest.kinds[sensor] == "video"
    sample_size = _VIDEO_SAMPLE_SIZE if is_video else _SERIES_SAMPLE_SIZE
    return context.dataset.select_training_refs(sensor)[:sample_size]


class ProfileResult(StepResult):
    """``value_range`` is the signal's normalization."""

    spec: EncoderSpec
    value_range: Any


@dataclass(frozen=True, eq=False)
class ProfileStep(ComputeStep[ProfileResult]):
    kind = "profile"
    version = 1
    result_type = ProfileResult

    context: Context
    sensor: str
    backbone_step: Step[BackboneResult]

    @property
    def title(self) -> str:
        return self.context.format_title(f"profile {self.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        settings = self.context.settings
        return {
            "clips": join_keys(self._refs),
            "store": self.context.get_signal(self.sensor).store_key,
            "backbone": self.backbone_step,
            "changed_tokens": settings.encoder.changed_tokens,
            "motion_readout": settings.encoder.motion_readout,
            "adapters": settings.encoder_adapters,
        }

    def get_data_dependencies(self) -> list[Step]:
        return [self.context.store_steps[self.sensor]]

    def compute_result(self, results: StepResults) -> ProfileResult:
        settings = self.context.settings
        architecture = results[self.backbone_step].architecture
        store = self.context.get_clip_store(self.context.get_signal(self.sensor))
        clips = list(map(store.read_clip, self._refs))
        signal = store.signal.fit_normalization(clips)
        notes = [signal.describe_normalization()]
        kept_patches = None
        if isinstance(architecture, Architecture):
            kept_patches, note = self._choose_patch_count(architecture, signal, clips)
            notes.append(note)
        elif isinstance(architecture, CompactArchitecture):
            architecture = replace(architecture, is_16_bit=clips[0].is_16_bit)
        elif architecture.type == "i3d" and settings.clip.frames < 2:
            raise UserError("clip.frames must be at least 2 for i3d")
        spec = EncoderSpec(
            architecture,
            settings.clip.frames,
            kept_patches,
            settings.encoder.motion_readout,
            adapters=settings.encoder_adapters,
        )
        note = "; ".join(filter(None, notes))
        return ProfileResult(spec=spec, value_range=signal.normalization, note=note)

    @cached_property
    def _refs(self) -> list[ClipRef]:
        return select_profile_refs(self.context, self.sensor)

    def _choose_patch_count(
        self, architecture: Architecture, signal: Signal, clips: Sequence[StoredClip]
    ) -> tuple[int | None, str]:
        """How many patches of a frame to keep, or ``None`` for all, and a note on the choice."""
        frame_count = self.context.settings.clip.frames
        fraction = self.context.settings.encoder.changed_tokens
        if architecture.downsample and frame_count % 2:
            raise UserError("clip.frames must be even for an encoder that downsamples in time")
        if architecture.downsample or frame_count == 1:
            if fraction not in ("auto", 1):
                raise UserError("encoder.changed_tokens needs several frames, not downsampled")
            fraction = 1.0
        reason = ""
        if fraction == "auto":
            inputs = (torch.from_numpy(signal.preprocess_clip(clip)) for clip in clips)
            fraction, coverage = choose_patch_fraction(inputs, architecture.patch)
            if fraction < 1:
                reason = f", which hold {coverage:.0%} of the change"
            else:
                reason = ", as no smaller fraction holds the change"
        patch_count = max(round(fraction * architecture.num_patches), 1)
        if patch_count == architecture.num_patches:
            return None, f"all patches{reason}"
        return patch_count, f"{patch_count} of {architecture.num_patches} patches{reason}"
