"""The steps that extend a base's classes, and fit one sensor's correction."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cm2ray.data.rows import Clip
from cm2ray.model.cm2net.branch import CosineScorer, load_correction, load_sensor
from cm2ray.model.cm2net.metadata import SensorMetadata
from cm2ray.model.cm2net.statistics import ClassStatistics
from cm2ray.model.weight_files import WeightFile
from cm2ray.networks.sensor import ScratchTrunk
from cm2ray.pipeline.cm2net.sensors import TrainedSensor
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, StepResults
from cm2ray.training.correction import Samples, fit_correction

_MAX_COPY_COUNT = 40
_AUGMENTED_CLIP_COUNT = 2000


class LabelsResult(StepResult):
    file: WeightFile


@dataclass(frozen=True, eq=False)
class LabelsStep(ComputeStep[LabelsResult]):
    """A new class gets a random unit vector, which is nearly orthogonal to all others."""

    kind = "labels"
    version = 1
    result_type = LabelsResult

    source: TrainedSensor

    @property
    def title(self) -> str:
        return self.source.context.format_title("add the new classes")

    def get_cache_key_inputs(self) -> dict[str, object]:
        context = self.source.context
        classes = context.dataset.classes
        return {"base": self.source.weights_step, "classes": classes, "seed": context.settings.seed}

    def compute_result(self, results: StepResults) -> LabelsResult:
        context = self.source.context
        earlier = context.weights.load_tensor(self.source.get_label_embeddings(results))
        # The class count is in the seed, so that a later update draws other vectors.
        rng = np.random.default_rng([context.settings.seed, len(earlier)])
        shape = len(context.dataset.classes) - len(earlier), earlier.shape[1]
        added = F.normalize(torch.from_numpy(rng.standard_normal(shape, np.float32)))
        return LabelsResult(file=context.weights.save_tensor("labels", torch.cat([earlier, added])))


class CorrectionResult(StepResult):
    sensor: SensorMetadata


@dataclass(frozen=True, eq=False)
class CorrectionStep(ComputeStep[CorrectionResult]):
    kind = "correction"
    version = 1
    result_type = CorrectionResult

    source: TrainedSensor
    labels_step: LabelsStep

    @property
    def context(self) -> Context:
        return self.source.context

    @property
    def title(self) -> str:
        return self.context.format_title(f"update {self.source.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        labels = [clip.label for clip in self.source.scoring_step.feature_clips]
        return {"features": self.source.scoring_step, "labels": [self.labels_step, labels]}

    def get_data_dependencies(self) -> list[Step]:
        return list(self.context.store_steps.values())

    def compute_result(self, results: StepResults) -> CorrectionResult:
        weights, classes = self.context.weights, self.context.dataset.classes
        labels = weights.load_tensor(results[self.labels_step].file)
        earlier_count = len(weights.load_tensor(self.source.get_label_embeddings(results)))
        sensor = self.source.get_metadata(results)
        clips, samples = self._load_labelled_features(results)
        unseen = [*sensor.unseen_classes, *classes[earlier_count:]]
        seen = {clip.label for clip in clips}
        unseen = [label for label in unseen if label not in seen]
        sensor = sensor.model_copy(update={"unseen_classes": unseen})
        if not clips:
            return CorrectionResult(sensor=sensor, note="no clips")

        new = ClassStatistics.from_features(*samples, len(classes))
        earlier = ClassStatistics(*map(torch.zeros_like, new))
        if sensor.statistics:
            earlier = ClassStatistics.load(weights, sensor.statistics).pad_classes(len(classes))
        network = load_sensor(sensor, weights, with_backbone=sensor.encoder.detects_rest)
        correction = load_correction(sensor, weights, classes)
        scorer = CosineScorer(network, labels, correction)
        torch.manual_seed(self.context.settings.seed)
        if isinstance(network.trunk, ScratchTrunk):
            samples = self._augment_clips(results, network.trunk, clips, samples.classes_N)
        weight, bias = fit_correction(earlier, new, samples, scorer.score_features)
        state = {"weight": correction.weight + weight, "bias": correction.bias + bias}
        files = {
            "correction": weights.save_state_dict("correction", state),
            "statistics": earlier.merge(new).save(weights),
        }
        return CorrectionResult(sensor=sensor.model_copy(update=files), note=f"{len(clips)} clips")

    def _load_labelled_features(self, results: StepResults) -> tuple[list[Clip], Samples]:
        clips, features = self.source.scoring_step.load_features(results)
        rows = [row for row, clip in enumerate(clips) if clip.label]
        indices = {label: index for index, label in enumerate(self.context.dataset.classes)}
        classes_N = torch.tensor([indices[clips[row].label] for row in rows])
        return [clips[row] for row in rows], Samples(torch.from_numpy(features[rows]), classes_N)

    def _augment_clips(
        self, results: StepResults, trunk: ScratchTrunk, clips: list[Clip], classes_N: Tensor
    ) -> Samples:
        """Each batch has copies of one clip, since the augmentation blends a batch's clips."""
        copy_count = min(_AUGMENTED_CLIP_COUNT // len(clips), _MAX_COPY_COUNT) or 1
        reader = self.source.get_clip_reader(results)
        features = []
        for ref in self.context.dataset.get_refs(clips, self.source.sensor):
            assert ref
            copies = np.stack([reader.read_view(ref)] * copy_count)
            features.append(trunk.backbone.encode_augmented_clips(torch.from_numpy(copies)))
        return Samples(torch.cat(features), classes_N.repeat_interleave(copy_count))
