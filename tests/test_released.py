"""Model directories of each released format. They must always load, so never change them.

Both models were trained on the demo's clips. ``answers.json`` has that release's predictions for
the frames and the side modality array in ``clip.npz``, which show a disc that moves left.
"""

import json

import numpy as np
import pytest
from support import ROOT

from cm2ray import Recognizer
from cm2ray.model.metadata import FORMAT_VERSION
from cm2ray.model.serialization import encode_metadata, read_metadata


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("method", ["cm2net", "cm3t"])
def test_released_model_loads_and_reproduces_predictions(version, method):
    directory = ROOT / f"tests/released/{version}"
    recognizer = Recognizer.load(directory / method)
    clip = np.load(directory / "clip.npz")
    for subset, expected in json.loads((directory / "answers.json").read_text())[method].items():
        prediction = recognizer.predict(**{name: clip[name] for name in subset.split("+")})
        assert prediction.label == expected["label"]
        # Releases of FFmpeg and libjpeg round color frames differently.
        tolerance = 1e-4 if subset == "depth" else 0.02
        assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=tolerance)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("method", ["cm2net", "cm3t"])
def test_released_metadata_is_encoded_without_change(version, method):
    directory = ROOT / f"tests/released/{version}/{method}"
    expected = (directory / "model.json").read_bytes()
    assert encode_metadata(read_metadata(str(directory))) == expected
