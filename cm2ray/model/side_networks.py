"""Fetching and running the frozen network of a side modality."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cm2ray.data.settings import SideKind, SideSettings
from cm2ray.model.metadata import ExtractorSpec
from cm2ray.model.weights import WeightStore
from cm2ray.networks.extractors import AudioExtractor, ImageExtractor, SentenceExtractor
from cm2ray.networks.float32 import use_ieee_float32
from cm2ray.signals.audio_decoding import SAMPLE_RATE
from cm2ray.signals.series import Channel

_NETWORKS = {"audio": AudioExtractor, "flow": ImageExtractor, "text": SentenceExtractor}


def fetch_extractor(
    kind: SideKind,
    uri: str,
    settings: SideSettings,
    weights: WeightStore,
    channels: Sequence[Channel] = (),
) -> tuple[ExtractorSpec, str]:
    """Save the pretrained network at ``uri`` to ``weights``. Return its spec and its note.

    ``channels`` are those of a side whose files are tables.
    """
    spec = ExtractorSpec(kind=kind, steps=settings.steps, flow=settings.flow)
    match kind:
        case "array" if channels:
            description = {"channels": [list(channel) for channel in channels]}
            return spec.model_copy(update={"description": description}), ""
        case "array":
            return spec, ""
        case "audio":
            network = AudioExtractor.fetch_weights(uri, SAMPLE_RATE)
        case "flow":
            network = ImageExtractor.fetch_weights(uri)
        case "text":
            network = SentenceExtractor.fetch_weights(uri)
    file = weights.save_state_dict(kind, network.state)
    spec = spec.model_copy(update={"description": network.description, "weights": file})
    return spec, network.note


class SideNetwork:
    def __init__(self, spec: ExtractorSpec, weights_directory: str, device: str) -> None:
        assert spec.weights, "arrays have no network"
        state_dict = WeightStore(weights_directory).load_state_dict(spec.weights)
        self._network = _NETWORKS[spec.kind](spec.description, state_dict).to(device).eval()

    @torch.inference_mode()
    @use_ieee_float32()
    def __call__(self, inputs: Any) -> np.ndarray:
        """A row of features for each step of audio, each image or each sentence."""
        return self._network(inputs).cpu().numpy()
