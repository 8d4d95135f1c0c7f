"""A CM²-Net sensor as a branch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.evaluation.scores import UNSEEN_SCORE, SideSubset, require_finite
from cm2ray.model.branch import BranchOutput, ExportGraph, SideFeatures
from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.model.weights import WeightStore
from cm2ray.networks.float32 import use_ieee_float32
from cm2ray.networks.sensor import Sensor, SensorEmbeddings, VideoBackbone, build_trunk

_Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


def load_sensor(metadata: SensorMetadata, weights: WeightStore, with_backbone: bool) -> Sensor:
    """A trained sensor, frozen. Without its backbone, it takes the backbone's features."""
    backbone = None
    if with_backbone:
        backbone = build_trunk(metadata.encoder, weights.load_state_dict(metadata.trunk))
    sensor = Sensor(metadata.encoder, backbone)
    sensor.load_head_weights(weights.load_state_dict(metadata.head))
    return sensor.requires_grad_(False).eval()


class ScoreCorrection(nn.Module):
    """What ``update`` changes: a linear function of the feature is added to the cosines."""

    def __init__(self, weight_KD: Tensor, bias_K: Tensor, is_unseen_K: Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight_KD)
        self.bias = nn.Buffer(bias_K)
        self.is_unseen = nn.Buffer(is_unseen_K)

    def forward(self, scores_BK: Tensor, features_BD: Tensor, embeddings_BE: Tensor) -> Tensor:
        """The embedding's length is 1, or less for a window at rest."""
        lengths_B1 = torch.linalg.vector_norm(embeddings_BE, dim=1, keepdim=True)
        scores_BK = scores_BK + lengths_B1 * F.linear(features_BD.float(), self.weight, self.bias)
        return scores_BK.masked_fill(self.is_unseen, UNSEEN_SCORE)


def load_correction(
    sensor: SensorMetadata, weights: WeightStore, classes: Sequence[str]
) -> ScoreCorrection:
    """It is 0 for each class that the sensor's last update did not have."""
    weight_KD = torch.zeros(len(classes), sensor.encoder.feature_width)
    bias_K = torch.zeros(len(classes))
    if sensor.correction:
        state = weights.load_state_dict(sensor.correction)
        weight_KD[: len(state["bias"])] = state["weight"]
        bias_K[: len(state["bias"])] = state["bias"]
    unseen = set(sensor.unseen_classes)
    return ScoreCorrection(weight_KD, bias_K, torch.tensor([name in unseen for name in classes]))


class CosineScorer(nn.Module):
    def __init__(
        self, sensor: Sensor, label_embeddings: Tensor, correction: ScoreCorrection | None
    ) -> None:
        super().__init__()
        self.sensor = sensor
        self.labels = nn.Buffer(label_embeddings)
        self.correction = correction

    def score_features(self, features: Tensor) -> Tensor:
        return self._compute_scores(features, self.sensor.head(features))

    def compute_outputs(self, inputs: Tensor) -> _Outputs:
        """The scores as a clip and as a window, and the clip's embedding and feature."""
        return self._score_embeddings(self.sensor(inputs))

    @property
    def video_backbone(self) -> VideoBackbone:
        assert isinstance(self.sensor.trunk, VideoBackbone)
        return self.sensor.trunk

    def score_frames(self, vectors_BTD: Tensor) -> _Outputs:
        backbone_features = self.video_backbone.combine_frames(vectors_BTD)
        return self._score_embeddings(self.sensor.embed_features(backbone_features))

    def _score_embeddings(self, embeddings: SensorEmbeddings) -> _Outputs:
        feature, embedding, window_embedding = embeddings
        scores = self._compute_scores(feature, embedding)
        window_scores = self._compute_scores(feature, window_embedding)
        return scores, window_scores, embedding, feature

    def _compute_scores(self, features: Tensor, embeddings: Tensor) -> Tensor:
        scores = embeddings @ self.labels.T
        return self.correction(scores, features, embeddings) if self.correction else scores


class _ExportedFunction(nn.Module):
    """``function`` of a scorer and one input, as a module that the exporter can trace."""

    def __init__(self, scorer: CosineScorer, function: Callable[[CosineScorer, Tensor], Any]):
        super().__init__()
        self.scorer = scorer
        self._function = function

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        return self._function(self.scorer, inputs[0])


class SensorBranch:
    """A ``TorchBranch``, and a ``FrameBranch`` if its backbone allows that."""

    def __init__(self, metadata: SensorMetadata, scorer: CosineScorer, device: str) -> None:
        self._metadata = metadata
        self._scorer = scorer.to(device)
        self._device = device

    def compute_scores(
        self, inputs: np.ndarray, side_features: SideFeatures, side_subsets: Sequence[SideSubset]
    ) -> BranchOutput:
        return self._convert_outputs(self._run_function(self._scorer.compute_outputs, inputs))

    def encode_frames(self, frames: np.ndarray) -> np.ndarray:
        return self._run_function(self._scorer.video_backbone.encode_frames, frames).cpu().numpy()

    def score_frames(self, vectors: np.ndarray) -> BranchOutput:
        return self._convert_outputs(self._run_function(self._scorer.score_frames, vectors))

    def build_export_graph(self) -> ExportGraph:
        export = partial(_ExportedFunction, self._scorer)
        frame_modules = None
        if self._metadata.encoder.encodes_frames_separately:
            frame_modules = (
                export(lambda scorer, frames: scorer.video_backbone.encode_frames(frames)),
                export(lambda scorer, vectors: scorer.score_frames(vectors)[:2]),
            )
        module = export(lambda scorer, inputs: scorer.compute_outputs(inputs)[:2])
        return ExportGraph(module, ("scores", "window_scores"), {}, frame_modules)

    @torch.inference_mode()
    @use_ieee_float32()
    def _run_function(self, function: Callable[[Tensor], Any], inputs: np.ndarray) -> Any:
        return function(torch.from_numpy(inputs).to(self._device))

    def _convert_outputs(self, outputs: _Outputs) -> BranchOutput:
        scores, window_scores, embeddings, features = (
            require_finite(tensor.cpu().numpy(), self._metadata.name) for tensor in outputs
        )
        return BranchOutput(scores[:, None], window_scores[:, None], embeddings, features)


@dataclass(frozen=True)
class SensorBranchBuilder:
    """``classes`` may end in some that an update is about to add."""

    sensor: SensorMetadata
    label_embeddings: WeightFile
    classes: Sequence[str]
    with_backbone: bool = True

    @classmethod
    def from_metadata(cls, metadata: CM2NetMetadata, name: str) -> SensorBranchBuilder:
        return cls(metadata.get_sensor(name), metadata.label_embeddings, metadata.classes)

    def build_branch(self, weights: WeightStore, device: str) -> SensorBranch:
        sensor = load_sensor(self.sensor, weights, self.with_backbone)
        labels = weights.load_tensor(self.label_embeddings)
        correction = None
        if self.sensor.correction or self.sensor.unseen_classes:
            correction = load_correction(self.sensor, weights, self.classes[: len(labels)])
        scorer = CosineScorer(sensor, labels, correction)
        return SensorBranch(self.sensor, scorer, device)
