"""A trained model of any method: a branch for each sensor, whose scores are averaged."""

import copy
import os
from collections.abc import Collection, Iterable, Sequence
from itertools import batched
from typing import Protocol, cast

import numpy as np

from cm2ray import storage
from cm2ray.errors import UserError, suggest_name
from cm2ray.evaluation.scores import SideSubset, fuse_scores
from cm2ray.installation import require_full_package
from cm2ray.model.branch import Branch, BranchOutput, FrameBranch
from cm2ray.model.frame_cache import FrameCachingBranch
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.serialization import is_export, read_inference_metadata
from cm2ray.model.side_features import ABSENT, SideExtractor
from cm2ray.signals.liveness import find_signal_error
from cm2ray.signals.signal import AnyStoredClip, Signal

# One clip as the networks take it: for each modality that it has, the inputs or the features.
Sample = dict[str, np.ndarray]

_GPU_BATCH_SIZE = 32
_CPU_BATCH_SIZE = 4


def require_known_names(
    names: Iterable[str], modalities: Sequence[str], options: Sequence[str] = ()
) -> None:
    for name in names:
        if name not in modalities and name not in options:
            suggestion = suggest_name(name, [*modalities, *options])
            raise UserError(
                f"The model has no sensor {name!r}; it has {', '.join(modalities)}.{suggestion}"
            )


class Backend(Protocol):
    """What runs a model's networks: PyTorch, or ONNX Runtime for an export."""

    device: str

    def load_branch(self, sensor: str) -> Branch: ...

    def preprocess_clip(self, signal: Signal, clip: AnyStoredClip) -> np.ndarray:
        """The clip as this backend's branches take it."""


def _open_backend(directory: str, metadata: ModelMetadata, device: str | None) -> Backend:
    """Only the library that is needed is imported."""
    if is_export(directory):
        from cm2ray.model.onnx_backend import OnnxBackend

        return OnnxBackend(directory, metadata, device)
    require_full_package(directory, "Give the directory that `cm2ray export` writes for it")
    from cm2ray.model.torch_backend import TorchBackend

    return TorchBackend(directory, metadata, device)


class Model:
    """``signals`` and ``sides`` hold the loaded modalities, and ``metadata`` describes all."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        modalities: Collection[str] | None = None,
        device: str | None = None,
    ) -> None:
        """Load ``modalities``, or all. A side modality also loads the sensor that it belongs to."""
        directory = storage.resolve_uri(directory)
        self.metadata = metadata = read_inference_metadata(directory)
        require_known_names(modalities or (), metadata.modalities)
        selected = set(modalities or metadata.modalities)
        self.task = metadata.task
        self._backend = _open_backend(directory, metadata, device)
        device = self._backend.device
        self.batch_size = _GPU_BATCH_SIZE if device.startswith("cuda") else _CPU_BATCH_SIZE
        self.sides = {name: side for name, side in metadata.sides.items() if name in selected}
        self.signals = {
            name: signal
            for name, signal in metadata.signals.items()
            if name in selected or self.get_side_names(name)
        }
        self.modalities = [*self.signals, *self.sides]
        self.branches = {name: self._backend.load_branch(name) for name in self.signals}
        self.side_extractors = {
            side: SideExtractor(self.sides[side].extractor, signal, directory, device)
            for name, signal in self.signals.items()
            for side in self.get_side_names(name)
        }

    def get_side_names(self, sensor: str) -> list[str]:
        """The loaded side modalities of ``sensor``."""
        return [name for name in self.metadata.get_sides(sensor) if name in self.sides]

    def with_frame_caches(self) -> Model:
        """A copy for one stream, which encodes the frames that its windows share only once."""
        model = copy.copy(self)
        model.branches = dict(self.branches)
        for name in self.branches.keys() & self.metadata.per_frame_sensors:
            model.branches[name] = FrameCachingBranch(cast(FrameBranch, self.branches[name]))
        return model

    def preprocess_clip(self, sensor: str, clip: AnyStoredClip) -> np.ndarray:
        return self._backend.preprocess_clip(self.signals[sensor], clip)

    def validate_clip(self, sensor: str, clip: AnyStoredClip) -> None:
        """Raise ``NoSignalError`` for a dead sensor, and ``UserError`` for another encoding."""
        signal = self.signals[sensor]
        signal.validate_clip(clip)
        learned_states = self.metadata.idle_states.get(sensor, ())
        if error := find_signal_error(signal.find_idle_state(clip), learned_states):
            raise error

    def compute_branch_output(
        self, sensor: str, samples: Sequence[Sample], side_subsets: Sequence[SideSubset]
    ) -> BranchOutput:
        """The last of ``side_subsets`` has all the sides."""
        outputs = []
        for batch in batched(samples, self.batch_size, strict=False):
            inputs = np.stack([sample[sensor] for sample in batch])
            side_features = {
                side: [sample.get(side, ABSENT) for sample in batch] for side in side_subsets[-1]
            }
            outputs.append(
                self.branches[sensor].compute_scores(inputs, side_features, side_subsets)
            )
        return BranchOutput.concatenate(outputs)

    def compute_scores(self, samples: Sequence[Sample], sliding_window: bool = False) -> np.ndarray:
        """A row of fused raw scores for each sample, or of NaN if it has no sensor."""
        sensor_scores = []
        for sensor in self.signals:
            scores = np.full((len(samples), self.task.num_outputs), np.nan, np.float32)
            rows = [row for row, sample in enumerate(samples) if sensor in sample]
            if rows:
                present = [samples[row] for row in rows]
                sides = [s for s in self.get_side_names(sensor) if any(s in p for p in present)]
                output = self.compute_branch_output(sensor, present, [tuple(sides)])
                scores[rows] = output.get_scores(sliding_window)[:, 0]
            sensor_scores.append(scores)
        return fuse_scores(sensor_scores)
