"""One clip through ``Recognizer`` and ONNX Runtime, against the dense model in PyTorch."""

import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paper
import torch

from cm2ray import Recognizer
from cm2ray.evaluation.calibration import Calibration
from cm2ray.export.command import export_model
from cm2ray.export.quantization import quantize_graph
from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
from cm2ray.model.serialization import write_model
from cm2ray.model.weights import WeightStore
from cm2ray.networks.sensor import Sensor
from cm2ray.networks.settings import Architecture, EncoderSpec
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.signals.settings import ClipFormat

CLASS_COUNT = 34


def write_random_model(directory: str) -> None:
    """B/16 with a quarter of the patches, as ``driveact-fast`` trains it for a fixed camera."""
    weights = WeightStore(directory)
    spec = EncoderSpec(Architecture(), 8, 49, motion_readout=True)
    # Layers that start at zero would be left out of the exported graph.
    backbone_weights = {
        name: tensor + 0.01 * torch.randn_like(tensor)
        for name, tensor in UniFormerV2(spec.architecture).state_dict().items()
    }
    sensor = SensorMetadata(
        name="rgb",
        clip=ClipFormat(),
        value_range=None,
        encoder=spec,
        trunk=weights.save_state_dict("trunk", backbone_weights),
        head=weights.save_state_dict("head", Sensor(spec).get_head_weights()),
    )
    metadata = CM2NetMetadata(
        classes=list(map(str, range(CLASS_COUNT))),
        label_embeddings=weights.save_tensor("labels", torch.eye(256)[:CLASS_COUNT]),
        sensors=[sensor],
        clip_seconds=3,
        temperatures={},
        windows=Calibration({}, {}),
        lineage=[{}],
    )
    write_model(metadata, directory, directory)


def measure_median_seconds(function: Callable[[], object]) -> float:
    """The first call is a warm-up, and does not count."""
    return statistics.median(timeit.repeat(function, number=1, repeat=6)[1:])


def measure_onnx_seconds(path: str, frames: np.ndarray) -> float:
    # An import before cm2ray's would start ONNX Runtime's telemetry.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return measure_median_seconds(lambda: session.run(None, {"frames": frames}))


@torch.no_grad()
def benchmark_predicting() -> dict[str, float]:
    """cm2ray's time includes resizing the frames, and the baseline's does not."""
    frames = np.random.default_rng(0).integers(256, size=(1, 8, 256, 256, 3), dtype=np.uint8)
    dense_encoder = paper.Encoder().eval()
    cropped_frames = torch.tensor(frames[:, :, :224, :224])
    dense_seconds = measure_median_seconds(lambda: dense_encoder(cropped_frames))
    with tempfile.TemporaryDirectory() as directory:
        write_random_model(directory)
        recognizer = Recognizer.load(directory, device="cpu")
        predict_seconds = measure_median_seconds(lambda: recognizer.predict(rgb=frames[0]))
        export_model(directory, f"{directory}/onnx", log=lambda line: None)
        onnx_seconds = measure_onnx_seconds(f"{directory}/onnx/rgb.onnx", frames)
        quantize_graph(Path(directory, "onnx/rgb.onnx"), Path(directory, "int8.onnx"))
        int8_seconds = measure_onnx_seconds(f"{directory}/int8.onnx", frames)
    return {
        "dense_seconds": dense_seconds,
        "predict": dense_seconds / predict_seconds,
        "predict_onnx": dense_seconds / onnx_seconds,
        "int8_speedup": onnx_seconds / int8_seconds,
    }
