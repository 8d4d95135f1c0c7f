"""A frozen backbone in bfloat16, which this processor may only emulate."""

import json

import numpy as np
import pytest
from support import get_executed_steps, run_cli


def read_features(path):
    return np.frombuffer(path.read_bytes()[:-8], np.float32)


def test_only_training_clips_are_encoded_in_bf16_and_metrics_are_those_of_evaluate(
    demo_manifest, tiny_clip, tmp_path
):
    arguments = (
        *("continual", "demo", f"manifest={demo_manifest}", f"output={tmp_path}", "epochs=2"),
        *(
            "modalities=rgb",
            f"text.weights={tiny_clip}",
            "encoder.tuning=frozen",
            "augment.views=1",
        ),
    )
    assert "train rgb" in get_executed_steps(run_cli(*arguments, "frozen_precision=bf16"))
    bf16_paths = list(tmp_path.rglob("*.0.bf16"))
    float_paths = list(tmp_path.glob("**/vectors/*/*/*.0"))
    assert (len(bf16_paths), len(float_paths)) == (6 * 24, 6 * 4)
    expected = json.loads((tmp_path / "metrics.json").read_text())["test"]["rgb"]
    result = run_cli("evaluate", tmp_path / "model", demo_manifest, "--json")
    assert json.loads(result.stdout)["rgb"]["top1"] == pytest.approx(expected["top1"])

    assert "train rgb" in get_executed_steps(run_cli(*arguments, "frozen_precision=fp32"))
    reduced, exact = read_features(bf16_paths[0]), read_features(bf16_paths[0].with_suffix(""))
    # bfloat16 has 8 significant bits.
    assert 0 < np.linalg.norm(reduced - exact) < 2**-5 * np.linalg.norm(exact)
