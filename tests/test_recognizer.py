import json
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
from support import CLASSES

from cm2ray import Recognizer, UserError, storage
from cm2ray.model.serialization import read_metadata, write_model


@pytest.fixture(scope="module")
def files(demo_manifest):
    names = {"rgb": "rgb/val_moving_up_0.mp4", "depth": "depth/val_moving_up_0.mkv"}
    return {sensor: demo_manifest.parent / name for sensor, name in names.items()}


def test_fusion_averages_scores_and_applies_softmax(model, files):
    recognizer = Recognizer.load(model)
    rgb, depth = (recognizer.predict(**{name: file}) for name, file in files.items())
    both = recognizer.predict(depth=files["depth"], rgb=files["rgb"])
    assert both.scores == pytest.approx({c: (rgb.scores[c] + depth.scores[c]) / 2 for c in CLASSES})
    for prediction, temperature in ((rgb, 0.2), (depth, 0.5), (both, 0.1)):
        terms = {c: np.exp(score / temperature) for c, score in prediction.scores.items()}
        assert prediction.probabilities == pytest.approx(
            {c: terms[c] / sum(terms.values()) for c in CLASSES}
        )
        assert prediction.label == max(terms, key=terms.get)
        assert prediction.calibrated == (prediction is not both)


def test_array_prediction_matches_file_prediction(model, files):
    recognizer = Recognizer.load(model)
    for name, pixel_format, tolerance in (("depth", "gray16le", 0), ("rgb", "rgb24", 0.03)):
        with av.open(str(files[name])) as container:
            frames = np.stack(
                [f.to_ndarray(format=pixel_format) for f in container.decode(video=0)]
            )
        # An array is resized in RGB and a file in YUV, so color results differ slightly.
        expected = recognizer.predict(**{name: files[name]}).scores
        assert recognizer.predict(**{name: frames}).scores == pytest.approx(expected, abs=tolerance)


def test_batch_predictions_match_single_predictions(model, files):
    recognizer = Recognizer.load(model)
    rng = np.random.default_rng(0)
    rgb = rng.integers(256, size=(6, 5, 20, 30, 3), dtype=np.uint8)
    depth = [files["depth"], None] * 3
    for index, prediction in enumerate(recognizer.predict_batch(rgb=rgb, depth=depth)):
        expected = recognizer.predict(rgb=rgb[index], depth=depth[index])
        assert prediction.modalities == expected.modalities
        assert prediction.scores == pytest.approx(expected.scores, abs=1e-5)
    assert index == 5
    with pytest.raises(UserError, match="an entry for each clip"):
        recognizer.predict_batch(rgb=rgb, depth=depth[1:])
    with pytest.raises(UserError, match="clip 1: Give a clip"):
        recognizer.predict_batch(depth=depth)


@pytest.mark.parametrize(
    ("videos", "message"),
    [
        ({}, "at least one of: rgb, depth"),
        ({"rbg": "a.mp4"}, "no sensor 'rbg'.*Did you mean 'rgb'"),
        ({"rgb": "nowhere.mp4"}, "rgb: nowhere.mp4: there is no such file"),
        ({"rgb": __file__}, "rgb: .*test_recognizer.py: it"),
        ({"rgb": np.zeros((4, 8, 8, 3), np.float32)}, "the array is float32"),
        ({"rgb": np.zeros((8, 8, 3), np.uint8)}, r"the array is uint8 \(8, 8, 3\)"),
        ({"depth": np.zeros((4, 8, 8), np.uint8)}, "8-bit frames, but the sensor's are 16-bit"),
    ],
)
def test_predict_rejects_invalid_input(model, videos, message):
    with pytest.raises(UserError, match=message):
        Recognizer.load(model).predict(**videos)


def test_predict_prints_json_and_imports_neither_ray_nor_deepspeed(model, files):
    blocked = "ray=None, deepspeed=None, transformers=None"
    code = f"import sys; sys.modules.update({blocked}); import cm2ray.__main__"
    command = [sys.executable, "-c", code, "predict", model, f"depth={files['depth']}", "--json"]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    expected = Recognizer.load(model).predict(depth=files["depth"])
    assert printed == {
        "label": expected.label,
        "probabilities": pytest.approx(expected.probabilities, abs=1e-5),
    }


def test_copied_model_gives_same_prediction(model, files, directory):
    write_model(read_metadata(str(model)), str(model), f"{directory}/copy")
    storage.copy(str(files["rgb"]), f"{directory}/clip.mp4")
    copied = Recognizer.load(f"{directory}/copy").predict(rgb=f"{directory}/clip.mp4")
    assert copied == Recognizer.load(model).predict(rgb=files["rgb"])


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("trunk-*", lambda b: b[:-1], r"trunk-\w+.safetensors is missing or incomplete"),
        ("labels-*", lambda b: b[:-1] + b"\x01", r"labels-\w+.safetensors is corrupt"),
        ("model.json", lambda b: b[:99], "model.json is corrupt"),
        (
            "model.json",
            lambda b: b.replace(b'"trunk-', b'"../trunk-'),
            "corrupt: sensors.0.trunk.name",
        ),
        ("model.json", lambda b: b.replace(b'_version": 2', b'_version": 9'), "format version 9"),
    ],
)
def test_corrupt_model_is_rejected_with_file_name(model, tmp_path, pattern, change, message):
    [file] = shutil.copytree(model, tmp_path / "m").glob(pattern)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UserError, match=message):
        Recognizer.load(tmp_path / "m")
