import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CM2NET_MODEL, CM3T_MODEL, ROOT

from cm2ray import Recognizer
from cm2ray.export.frame_input import FramePreprocessing
from cm2ray.export.graphs import SensorExporter
from cm2ray.signals.settings import ClipFormat
from cm2ray.signals.video_signal import VideoSignal


@pytest.fixture(scope="module")
def cm3t_export(tmp_path_factory):
    """Exported by the command in a new process, whose home directory is ``home``."""
    root = tmp_path_factory.mktemp("cm3t_export")
    command = [sys.executable, "-m", "cm2ray", "export", CM3T_MODEL, "--out", root / "onnx"]
    subprocess.run(command, env=create_environment(root), check=True)
    return root


def create_environment(root):
    """Has an empty home directory, and no variable that turns ONNX Runtime's telemetry off."""
    (root / "home").mkdir()
    return {"PATH": os.environ["PATH"], "HOME": str(root / "home")}


@given(st.integers(8, 240), st.booleans())
def test_graph_preprocessing_matches_opencv(size, is_16_bit):
    signal = VideoSignal(ClipFormat(1, size), (900, 3000) if is_16_bit else None)
    rng = np.random.default_rng(size)
    if is_16_bit:
        frames = rng.integers(4000, size=(1, 300, 300), dtype=np.uint16)
    else:
        frames = rng.integers(256, size=(1, 300, 300, 3), dtype=np.uint8)
    clip = signal.convert_array(frames)
    [actual] = FramePreprocessing(signal)(torch.from_numpy(np.array([clip.decode_frames()])))
    assert np.array_equal(actual, signal.preprocess_clip(clip))


@pytest.mark.parametrize(
    ("example_index", "sensor", "name"), [(0, "rgb", "clip.mp4"), (1, "depth", "clip.mkv")]
)
def test_documented_onnx_example_matches_predict(
    cm2net_export, demo_manifest, tmp_path, example_index, sensor, name
):
    page = (ROOT / "docs/onnx.md").read_text()
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[example_index]
    assert len([line for line in example.splitlines() if line]) <= 14
    clip = next(demo_manifest.parent.glob(f"{sensor}/test_moving_up_0.*"))
    shutil.copy(clip, cm2net_export.parent / name)
    code = f"import sys; sys.modules.update(torch=None, cm2ray=None)\n{example}print(*scores[0])"
    environment = create_environment(tmp_path)
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=cm2net_export.parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert os.listdir(environment["HOME"]) == []
    label, *scores = result.stdout.split()
    recognizer = Recognizer.load(CM2NET_MODEL)
    expected = recognizer.predict(**{sensor: clip})
    assert label == expected.label == "moving_up"
    assert list(map(float, scores)) == pytest.approx(
        [expected.scores[c] for c in recognizer.classes], abs=1e-5
    )
    index = json.loads((cm2net_export / "export.json").read_text())
    terms = np.exp(np.array(scores, float) / index["temperatures"][sensor])
    assert terms.max() / terms.sum() == pytest.approx(expected.confidence, abs=1e-4)
    assert str(ROOT).encode() not in (cm2net_export / f"{sensor}.onnx").read_bytes()


def test_export_writes_nothing_to_home_directory(cm3t_export):
    assert [path for path in (cm3t_export / "home").rglob("*") if path.is_file()] == []


def test_cm3t_graph_takes_frames_and_side_features(cm3t_export):
    # An import before cm2ray's would start ONNX Runtime's telemetry.
    import onnxruntime

    recognizer, clip = Recognizer.load(CM3T_MODEL), np.load(CM3T_MODEL.parent / "clip.npz")
    session = onnxruntime.InferenceSession(cm3t_export / "onnx/rgb.onnx")
    features = recognizer.sample(rgb=clip["rgb"], track=clip["track"])["track"]
    stored_clip = recognizer.model.signals["rgb"].convert_array(clip["rgb"])
    onnx_inputs = {
        "frames": np.array([stored_clip.decode_frames()] * 2),
        "track_features": np.array([features] * 2),
        "track_present": np.array([True, False]),
    }
    labels = json.loads((cm3t_export / "onnx/export.json").read_text())["labels"]
    expected = recognizer.predict_batch(rgb=[clip["rgb"]] * 2, track=[clip["track"], None])
    for scores, prediction in zip(session.run(None, onnx_inputs)[0], expected, strict=True):
        assert dict(zip(labels, scores, strict=True)) == pytest.approx(prediction.scores, abs=1e-4)
    assert expected[0].scores != pytest.approx(expected[1].scores, abs=0.1)


@pytest.fixture
def reused_graphs(cm2net_export, monkeypatch):
    """An export of ``CM2NET_MODEL`` copies its graphs, because tracing takes many seconds."""

    def copy_graphs(self, directory):
        for path in cm2net_export.glob("*.onnx*"):
            shutil.copy(path, directory)

    monkeypatch.setattr(SensorExporter, "write_graphs", copy_graphs)


@pytest.mark.usefixtures("reused_graphs")
def test_export_keeps_earlier_files_when_graph_check_fails(
    cm2net_export, cli, tmp_path, monkeypatch
):
    output_directory = shutil.copytree(cm2net_export, tmp_path / "onnx")
    expected = {file: file.read_bytes() for file in output_directory.iterdir()}
    preprocess_clip = VideoSignal.preprocess_clip

    def preprocess_in_reverse(self, clip):
        return preprocess_clip(self, clip)[::-1].copy()

    monkeypatch.setattr(VideoSignal, "preprocess_clip", preprocess_in_reverse)
    status, _, errors = cli("export", CM2NET_MODEL, "--out", output_directory)
    assert status == 2 and "differ from PyTorch's" in errors
    assert {file: file.read_bytes() for file in output_directory.iterdir()} == expected


@pytest.mark.usefixtures("reused_graphs")
def test_export_of_another_model_archives_the_earlier_export(cm3t_export, cli, tmp_path):
    output_directory = shutil.copytree(cm3t_export / "onnx", tmp_path / "onnx")
    expected = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    status, output, _ = cli("export", CM2NET_MODEL, "--out", output_directory)
    [archive] = (output_directory / "_previous").iterdir()
    assert status == 0 and str(archive) in output
    assert {path.name: path.read_bytes() for path in archive.iterdir()} == expected


def test_export_rejects_directory_with_unrelated_files(cli, tmp_path):
    (tmp_path / "rgb.onnx").write_text("mine")
    assert "rgb.onnx is not from an export" in cli("export", CM2NET_MODEL, "--out", tmp_path)[2]
    (tmp_path / "export.json").write_text('{"files": ["rgb.onnx"]}')
    assert "export.json is not from an export" in cli("export", CM2NET_MODEL, "--out", tmp_path)[2]
