"""The step that builds the 1-D encoder for a sensor's channels, with their scales."""

from dataclasses import dataclass

import torch

from cm2ray.networks.series import SeriesEncoder
from cm2ray.networks.settings import SeriesArchitecture
from cm2ray.pipeline.cm2net.initial_weights import BackboneResult
from cm2ray.pipeline.cm2net.profile import select_profile_refs
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.step import ComputeStep, Step, StepResults
from cm2ray.signals.channel_groups import find_vectors
from cm2ray.signals.series_signal import ResampledSignal


@dataclass(frozen=True, eq=False)
class SeriesBackboneStep(ComputeStep[BackboneResult]):
    kind = "backbone"
    version = 2
    result_type = BackboneResult

    context: Context
    sensor: str

    @property
    def title(self) -> str:
        return self.context.format_title(f"starting weights (1-D encoder for {self.sensor})")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {
            "clips": join_keys(select_profile_refs(self.context, self.sensor)),
            "store": self.context.get_signal(self.sensor).store_key,
            "seed": self.context.settings.seed,
        }

    def get_data_dependencies(self) -> list[Step]:
        return [self.context.store_steps[self.sensor]]

    def compute_result(self, results: StepResults) -> BackboneResult:
        context = self.context
        store = context.get_clip_store(context.get_signal(self.sensor))
        clips = list(map(store.read_clip, select_profile_refs(context, self.sensor)))
        signal = store.signal.fit_normalization(clips)
        assert isinstance(signal, ResampledSignal)
        profile = signal.fitted_profile
        channels = profile.channels
        architecture = SeriesArchitecture(
            len(channels), find_vectors(channels), is_spectrum=signal.kind == "audio"
        )
        torch.manual_seed(context.settings.seed)
        encoder = SeriesEncoder(architecture)
        normalization = profile.means, profile.level_factors, profile.change_factors
        encoder.set_normalization(*torch.tensor(normalization))
        file = context.weights.save_state_dict("trunk", encoder.state_dict())
        return BackboneResult(architecture=architecture, file=file)
