"""Running an exported directory with ONNX Runtime, on the CPU."""

import os
import tempfile
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnxruntime

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.evaluation.scores import SideSubset, require_finite
from cm2ray.model.branch import BranchOutput, SideFeatures, stack_side_features
from cm2ray.model.metadata import ModelMetadata, SideMetadata
from cm2ray.model.serialization import read_export_index
from cm2ray.model.side_features import ABSENT
from cm2ray.model.weight_files import copy_weights, verify_file
from cm2ray.processors import count_threads
from cm2ray.signals.signal import AnyStoredClip, Signal

_LOG_ERRORS_ONLY = 3


class OnnxGraph:
    """A graph that loads on first use, because a sensor has up to three and needs one or two."""

    def __init__(self, path: str) -> None:
        self._path = path

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = count_threads()
        options.log_severity_level = _LOG_ERRORS_ONLY
        # Threads that spin between calls would take the cores from decoding.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(self._path, options, ["CPUExecutionProvider"])

    def compute_outputs(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Rows run one by one, because int8 graphs scale their activations over a whole call."""
        names = [graph_input.name for graph_input in self._session.get_inputs()]
        outputs = [
            self._session.run(None, {name: x[None] for name, x in zip(names, row, strict=True)})
            for row in zip(*inputs, strict=True)
        ]
        return list(map(np.concatenate, zip(*outputs, strict=True)))


class OnnxBranch:
    """A ``Branch``, and with three ``graphs`` a ``FrameBranch``. It gives no embeddings."""

    def __init__(
        self, sensor: str, graphs: Sequence[OnnxGraph], sides: Sequence[SideMetadata]
    ) -> None:
        self._sensor = sensor
        self._clip_graph, *self._frame_graphs = graphs
        self._sides = sides

    def compute_scores(
        self, inputs: np.ndarray, side_features: SideFeatures, side_subsets: Sequence[SideSubset]
    ) -> BranchOutput:
        subset_outputs = []
        for subset in side_subsets:
            arrays = [inputs]
            for side in self._sides:
                features = (
                    side_features[side.name] if side.name in subset else [ABSENT] * len(inputs)
                )
                arrays += stack_side_features(side, features)
            subset_outputs.append(self._clip_graph.compute_outputs(arrays))
        return self._join_outputs(subset_outputs)

    def encode_frames(self, frames: np.ndarray) -> np.ndarray:
        [vectors] = self._frame_graphs[0].compute_outputs([frames])
        return vectors

    def score_frames(self, vectors: np.ndarray) -> BranchOutput:
        return self._join_outputs([self._frame_graphs[1].compute_outputs([vectors])])

    def _join_outputs(self, subset_outputs: Sequence[list[np.ndarray]]) -> BranchOutput:
        """A graph with one output scores windows as it scores clips."""
        scores, window_scores = (
            require_finite(
                np.stack([outputs[index] for outputs in subset_outputs], 1), self._sensor
            )
            for index in (0, -1)
        )
        no_features = np.zeros((len(scores), 0), np.float32)
        return BranchOutput(scores, window_scores, no_features, no_features)


class OnnxBackend:
    """A ``Backend``. It keeps a local copy of a remote directory's graphs while it exists."""

    device = "cpu"

    def __init__(self, directory: str, metadata: ModelMetadata, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise UserError(
                f"{directory} is an export, which runs on the CPU. For {device}, load the model "
                "directory that it was exported from"
            )
        self._metadata = metadata
        self._index = read_export_index(directory)
        self._directory = self._local_directory = directory
        self._verified_names: set[str] = set()
        if storage.is_remote(directory):
            self._download = tempfile.TemporaryDirectory(prefix="cm2ray-")
            self._local_directory = self._download.name

    def load_branch(self, sensor: str) -> OnnxBranch:
        entry = self._index.sensors[sensor]
        graph_names = [entry.file, *entry.frame_files]
        self._verify_files({*graph_names, *entry.data_files})
        graphs = [OnnxGraph(os.path.join(self._local_directory, name)) for name in graph_names]
        return OnnxBranch(sensor, graphs, list(self._metadata.get_sides(sensor).values()))

    def preprocess_clip(self, signal: Signal, clip: AnyStoredClip) -> np.ndarray:
        return signal.build_graph_input(clip)

    def _verify_files(self, names: set[str]) -> None:
        names = names - self._verified_names
        files = [file for file in self._index.graph_files if file.name in names]
        if self._local_directory == self._directory:
            for file in files:
                verify_file(self._directory, file)
        else:
            copy_weights(files, self._directory, self._local_directory)
        self._verified_names |= names
