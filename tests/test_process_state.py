"""Process-wide state: signal handlers, forked children and torch's precision settings."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import CM2NET_MODEL


def run_python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def test_sigterm_removes_temporary_directories_in_command_without_ray(tmp_path):
    code = """
import signal, tempfile
from cm2ray import cli

@cli.app.command()
def terminate():
    with tempfile.TemporaryDirectory():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            print("cleanup finished")

cli.main(["terminate"])
"""
    result = run_python(code, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, "cleanup finished\n")
    assert os.listdir(tmp_path) == []


def test_error_message_escapes_control_characters(cli, tmp_path):
    status, _, errors = cli("predict", tmp_path / "\x1b[2J", "rgb=clip.mp4")
    assert status == 2 and "\x1b" not in errors and "\\x1b[2J" in errors


def test_predict_in_forked_child_gives_parent_scores():
    code = f"""
import os, signal, numpy as np, torch
from cm2ray import Recognizer

torch.set_num_threads(2)
recognizer = Recognizer.load({str(CM2NET_MODEL)!r}, device="cpu")
frames = np.random.default_rng(0).integers(0, 256, (8, 480, 640, 3), np.uint8)
expected = recognizer.predict(rgb=frames).scores
if (pid := os.fork()) == 0:
    signal.alarm(30)
    scores = recognizer.predict(rgb=frames).scores
    np.testing.assert_allclose(list(scores.values()), list(expected.values()), atol=1e-5)
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
assert torch.get_num_threads() == 2
"""
    result = run_python(code)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def reduced_matmul_precision():
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    precisions = [backend.fp32_precision for backend in backends]
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")
    for backend, precision in zip(backends, precisions, strict=True):
        backend.fp32_precision = precision


def read_precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision


def test_stored_features_use_ieee_float32_and_restore_settings(reduced_matmul_precision):
    from cm2ray.pipeline.feature_extraction import ClipView, FeatureExtractor
    from cm2ray.runtime.interface import MapContext

    matrix = np.random.default_rng(0).normal(size=(64, 64))
    precisions = []

    class MatrixSquare(torch.nn.Module):
        def forward(self, inputs):
            precisions.append(read_precisions())
            return inputs @ inputs

    builder = SimpleNamespace(build_network=lambda weights: MatrixSquare())
    reader = SimpleNamespace(shape=matrix.shape, read_view=lambda *view: matrix.astype(np.float32))
    extractor = FeatureExtractor(builder, reader, weights_directory="")
    context = MapContext("cpu", lambda count: None)
    with torch.autocast("cpu", torch.bfloat16):
        [(_, [product])] = extractor.run_network([ClipView(None, 0)], context)
    assert precisions == [("ieee", "ieee")]
    np.testing.assert_allclose(product, matrix @ matrix, atol=1e-4)
    assert read_precisions() == ("tf32", "tf32")
    assert torch.get_float32_matmul_precision() == "medium"


def test_overlapping_float32_blocks_restore_settings_after_last_exit(reduced_matmul_precision):
    from cm2ray.networks.float32 import use_ieee_float32

    first, second = use_ieee_float32(), use_ieee_float32()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert read_precisions() == ("ieee", "ieee")
    second.__exit__(None, None, None)
    assert read_precisions() == ("tf32", "tf32")
