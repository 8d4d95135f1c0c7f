"""The learning rate of CM²-Net's adapters."""

import pytest
from safetensors.torch import load_file
from support import run_cli


@pytest.mark.parametrize(("overrides", "expected"), [((), 5e-5), (("encoder.lr_share=1",), 1e-3)])
def test_first_step_moves_adapters_by_their_fraction_of_the_learning_rate(
    demo_manifest, tiny_clip, tmp_path, overrides, expected
):
    """Adam's first step is the learning rate times the gradient's sign, and ``up`` starts at 0."""
    result = run_cli(
        *("continual", "demo", f"manifest={demo_manifest}", f"output={tmp_path}"),
        *("modalities=[rgb]", f"text.weights={tiny_clip}", "encoder.tuning=adapters"),
        *("epochs=1", "train.batch_size=256", "train.lr=1e-3", "train.warmup=0", *overrides),
    )
    assert result.returncode == 0, result.stderr
    weights = load_file(next((tmp_path / "model").glob("head-*")))
    assert weights["trunk.adapters.0.mlp.up"].abs().max() == pytest.approx(expected, rel=1e-2)
    assert (weights["readout.norm.weight"] - 1).abs().max() == pytest.approx(1e-3, rel=1e-2)
