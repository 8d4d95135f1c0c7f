"""One sensor as ONNX graphs, from a sampled clip to raw scores."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast
from urllib.parse import quote

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from cm2ray.export.frame_input import FrameInput
from cm2ray.export.series_input import SeriesInput
from cm2ray.model.branch import TorchBranch
from cm2ray.model.model import Model, Sample
from cm2ray.signals.series_signal import ResampledSignal
from cm2ray.signals.signal import AnyStoredClip, Signal
from cm2ray.signals.video_signal import VideoSignal

# The graph is traced with one clip fewer, so the check also shows that the batch size is free.
_TEST_CLIP_COUNT = 3


class GraphInput(Protocol):
    """What a graph takes from one kind of sensor."""

    name: str

    def build_preprocessing(self) -> nn.Module:
        """The part of ``Signal.preprocess_clip`` that the graph contains."""

    def generate_clip(self, rng: np.random.Generator) -> AnyStoredClip:
        """A clip for the check."""

    def describe(self) -> dict[str, Any]:
        """The fields of ``export.json`` that say how to sample a clip."""


def _create_graph_input(signal: Signal) -> GraphInput:
    if isinstance(signal, VideoSignal):
        return FrameInput(signal)
    assert isinstance(signal, ResampledSignal)
    return SeriesInput(signal)


class _PreprocessedBranch(nn.Module):
    def __init__(self, preprocessing: nn.Module, branch: nn.Module) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.branch = branch

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        return self.branch([self.preprocessing(inputs[0]), *inputs[1:]])


def _trace_module(
    module: nn.Module, arrays: Mapping[str, np.ndarray], output_names: Sequence[str], path: str
) -> None:
    inputs = [torch.from_numpy(array[1:]) for array in arrays.values()]
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # A first pass computes Swin's windows, which then enter the graph as constants.
        module.eval()(inputs)
        batch_dimension = torch.export.Dim("clips", min=1)
        program = torch.onnx.export(
            module,
            (inputs,),
            input_names=list(arrays),
            output_names=output_names,
            dynamic_shapes=([{0: batch_dimension}] * len(inputs),),
            verbose=False,
        )
    assert program is not None
    # The exporter records each node's source code, with local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)


def _run_graph(path: str, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, inputs)


class SensorExporter:
    """Writes a sensor's graphs, and compares them with the model on generated clips.

    The first of ``file_names`` scores a clip. Any others are the two parts of a ``FrameBranch``.
    """

    def __init__(self, model: Model, sensor: str, rng: np.random.Generator) -> None:
        signal = model.signals[sensor]
        self._model = model
        self._input = _create_graph_input(signal)
        self._graph = cast(TorchBranch, model.branches[sensor]).build_export_graph()
        stem = quote(sensor, safe="")
        self.file_names = [f"{stem}.onnx"]
        if self._graph.frame_modules:
            self.file_names += [f"{stem}@frame.onnx", f"{stem}@vectors.onnx"]
        clips = [self._input.generate_clip(rng) for _ in range(_TEST_CLIP_COUNT)]
        self._onnx_inputs = {self._input.name: np.stack(list(map(signal.build_graph_input, clips)))}
        self._samples: list[Sample] = [{sensor: signal.preprocess_clip(clip)} for clip in clips]
        for index, (side, (mean, std)) in enumerate(self._graph.side_statistics.items()):
            features = mean + std * rng.standard_normal((len(clips), *mean.shape), np.float32)
            is_present = np.arange(len(clips)) != index % len(clips)
            self._onnx_inputs |= {f"{side}_features": features, f"{side}_present": is_present}
            for row in np.flatnonzero(is_present):
                self._samples[row][side] = features[row]

    def write_graphs(self, directory: str) -> None:
        clip_path, *frame_paths = (f"{directory}/{name}" for name in self.file_names)
        preprocessing = self._input.build_preprocessing()
        module = _PreprocessedBranch(preprocessing, self._graph.module)
        _trace_module(module, self._onnx_inputs, self._graph.output_names, clip_path)
        if not self._graph.frame_modules:
            return
        encoder, scorer = self._graph.frame_modules
        frames = {"frames": self._onnx_inputs["frames"][:, :1].copy()}
        module = _PreprocessedBranch(preprocessing, encoder)
        _trace_module(module, frames, ["vectors"], frame_paths[0])
        vectors = {"vectors": self._encode_frames(frame_paths[0])}
        _trace_module(scorer, vectors, self._graph.output_names, frame_paths[1])

    def measure_difference(self, directory: str) -> float:
        """The largest difference between the scores of the ONNX files and of the model."""
        clip_path, *frame_paths = (f"{directory}/{name}" for name in self.file_names)
        first_clip = {name: array[:1] for name, array in self._onnx_inputs.items()}
        results = [_run_graph(clip_path, self._onnx_inputs), _run_graph(clip_path, first_clip)]
        if frame_paths:
            vectors = self._encode_frames(frame_paths[0])
            results.append(_run_graph(frame_paths[1], {"vectors": vectors}))
        differences = []
        for index, name in enumerate(self._graph.output_names):
            expected = self._model.compute_scores(self._samples, name == "window_scores")
            differences += [result[index] - expected[: len(result[index])] for result in results]
        return float(np.abs(np.vstack(differences)).max())

    def describe_interface(self) -> dict[str, Any]:
        """What a program needs to know to run the sensor's first graph itself."""
        return {
            "inputs": {
                name: {"dtype": array.dtype.name, "shape": ["clips", *array.shape[1:]]}
                for name, array in self._onnx_inputs.items()
            },
            "outputs": self._graph.output_names,
            **self._input.describe(),
        }

    def _encode_frames(self, path: str) -> np.ndarray:
        clips = self._onnx_inputs["frames"]
        [vectors] = _run_graph(path, {"frames": clips.reshape(-1, 1, *clips.shape[2:])})
        return vectors.reshape(*clips.shape[:2], -1)
