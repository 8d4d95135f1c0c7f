"""The frozen, pretrained networks that turn audio, images and sentences into features.

Each network is fetched once, and then rebuilt from a description and a state dict, which are
stored in the model directory.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cm2ray.errors import UserError
from cm2ray.networks import pretrained_tensors
from cm2ray.networks.adapted import PixelNormalization
from cm2ray.networks.state_dicts import StateDict, complete_state_dict, rename_keys
from cm2ray.networks.transformers_weights import build_model, load_from_config_files, load_model

Description = dict[str, Any]

# Whisper pads all audio to 30 s. We truncate its encoder to chunks of this length, which is faster.
_CHUNK_SECONDS = 5
_WHISPER_STEPS_PER_SECOND = 50
_MAX_TOKENS = 128
_TOKENIZER = "tokenizer.json"
_RESNET_ANCHOR_KEYS = ("layer1.0.conv1.weight", "embedder.embedder.convolution.weight")
_BATCH_COUNTERS = re.compile(r".*\.num_batches_tracked")
# Applied in order, these turn the names of a ResNet from transformers into those of torchvision.
_RESNET_RENAMES = {
    r"^embedder\.embedder\.": "layer.0.",
    **{rf"^encoder\.stages\.{stage}\.layers\.": f"layer{stage + 1}." for stage in range(4)},
    **{rf"layer\.{index}\.convolution": f"conv{index + 1}" for index in range(2)},
    **{rf"layer\.{index}\.normalization": f"bn{index + 1}" for index in range(2)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


class FetchedNetwork(NamedTuple):
    """``note`` says which copy of the weights was taken, if the checkpoint has several."""

    description: Description
    state: StateDict
    note: str


def _rebuild_model(description: Description, state: Mapping[str, Tensor]) -> nn.Module:
    from transformers import AutoConfig

    model = build_model(AutoConfig.for_model(**description["config"]))
    model.load_state_dict(state)
    return model.float()


def _describe_model(model: Any) -> Description:
    config = json.loads(model.config.to_json_string(use_diff=False))
    return {"config": {key: value for key, value in config.items() if not key.startswith("_")}}


class AudioExtractor(nn.Module):
    """Whisper's encoder, or any ``transformers`` model of 16 kHz audio with a hidden state."""

    @staticmethod
    def fetch_weights(uri: str, sample_rate: int) -> FetchedNetwork:
        from transformers import AutoFeatureExtractor

        model, note = load_model(uri)
        feature_extractor = load_from_config_files(AutoFeatureExtractor, uri)
        preprocessor = json.loads(feature_extractor.to_json_string())
        if preprocessor.get("sampling_rate") != sample_rate:
            raise UserError(f"{uri} is not an audio model for {sample_rate} Hz")
        if model.config.model_type != "whisper":
            description = _describe_model(model) | {"front": preprocessor}
            return FetchedNetwork(description, model.state_dict(), note)
        num_steps = _CHUNK_SECONDS * _WHISPER_STEPS_PER_SECOND
        model.config.max_source_positions = num_steps
        state = model.state_dict()
        state["embed_positions.weight"] = state["embed_positions.weight"][:num_steps]
        preprocessor = {
            "feature_extractor_type": preprocessor["feature_extractor_type"],
            "feature_size": preprocessor["feature_size"],
            "chunk_length": _CHUNK_SECONDS,
        }
        return FetchedNetwork(_describe_model(model) | {"front": preprocessor}, state, note)

    def __init__(self, description: Description, state: Mapping[str, Tensor]) -> None:
        from transformers.models.auto.feature_extraction_auto import (
            feature_extractor_class_from_name,
        )

        super().__init__()
        self.model = _rebuild_model(description, state)
        self._pads_input = description["config"]["model_type"] == "whisper"
        preprocessor = description["front"]
        preprocessor_class = feature_extractor_class_from_name(
            preprocessor["feature_extractor_type"]
        )
        self._preprocessor = preprocessor_class.from_dict(preprocessor)

    def forward(self, samples: np.ndarray) -> Tensor:
        """``(steps, F)``, without the steps of Whisper's padding."""
        sample_rate = self._preprocessor.sampling_rate
        device = next(self.parameters()).device
        min_length = sample_rate // 10
        samples = np.pad(samples, (0, max(min_length - len(samples), 0)))
        num_chunks = math.ceil(len(samples) / (_CHUNK_SECONDS * sample_rate))
        features = []
        for chunk in np.array_split(samples, num_chunks):
            inputs = self._preprocessor(chunk, sampling_rate=sample_rate, return_tensors="pt")
            hidden = self.model(inputs[self._preprocessor.model_input_names[0]].to(device))[0][0]
            if self._pads_input:
                hidden = hidden[: round(len(chunk) / sample_rate * _WHISPER_STEPS_PER_SECOND)]
            features.append(hidden)
        return torch.cat(features)


class ImageExtractor(nn.Module):
    """ResNet-18 up to its pooled feature."""

    @staticmethod
    def _build_network() -> nn.Module:
        from torchvision.models import resnet18

        network = resnet18()
        network.fc = nn.Identity()
        return network

    @staticmethod
    def fetch_weights(uri: str) -> FetchedNetwork:
        defaults = ImageExtractor._build_network().state_dict()
        network = pretrained_tensors.read_network(uri, _RESNET_ANCHOR_KEYS)
        tensors = rename_keys(network.tensors, _RESNET_RENAMES)
        state = {key: value for key, value in tensors.items() if not key.startswith("fc.")}
        state = complete_state_dict(state, defaults, _BATCH_COUNTERS, "ResNet-18", uri)
        return FetchedNetwork({}, state, network.note)

    def __init__(self, description: Description, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.pixels = PixelNormalization()
        self.model = self._build_network()
        self.model.load_state_dict(state)

    def forward(self, images_THWC: np.ndarray) -> Tensor:
        images = torch.from_numpy(images_THWC).to(self.pixels.scale.device)
        return self.model(self.pixels(images).movedim(-1, 1))


class SentenceExtractor(nn.Module):
    """The mean token of a ``transformers`` text encoder."""

    @staticmethod
    def fetch_weights(uri: str) -> FetchedNetwork:
        from transformers import AutoTokenizer

        model, note = load_model(uri)
        tokenizer = load_from_config_files(AutoTokenizer, uri).backend_tokenizer
        # Without its files, transformers builds a tokenizer that maps every word to one token.
        if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()):
            raise UserError(f"{uri} has no tokenizer beside it; save the tokenizer there too")
        tokenizer_bytes = torch.frombuffer(
            bytearray(tokenizer.to_str().encode()), dtype=torch.uint8
        )
        state = model.state_dict() | {_TOKENIZER: tokenizer_bytes}
        return FetchedNetwork(_describe_model(model), state, note)

    def __init__(self, description: Description, state: Mapping[str, Tensor]) -> None:
        from tokenizers import Tokenizer

        super().__init__()
        weights = {key: value for key, value in state.items() if key != _TOKENIZER}
        self.model = _rebuild_model(description, weights)
        self._tokenizer = Tokenizer.from_buffer(state[_TOKENIZER].numpy().tobytes())
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)

    def forward(self, sentences: Sequence[str]) -> Tensor:
        device = next(self.parameters()).device
        vectors = []
        for sentence in sentences:
            encoding = self._tokenizer.encode(sentence)
            # Tokens beyond _MAX_TOKENS are encoded in further chunks, so that no text is lost.
            hidden_states = [
                self.model(torch.tensor([chunk.ids], device=device))[0][0]
                for chunk in (encoding, *encoding.overflowing)
            ]
            vectors.append(torch.cat(hidden_states).mean(0))
        return torch.stack(vectors)
