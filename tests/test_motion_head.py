"""CM3T's motion head."""

import json

import pytest
import torch
from support import randomize, run_cli
from torch.nn import functional as F
from toy import SWIN

from cm2ray.config import load_settings
from cm2ray.errors import UserError
from cm2ray.model.serialization import read_metadata
from cm2ray.networks.adapted import AdaptedSwin
from cm2ray.networks.grid_pooling import pool_to_grid
from cm2ray.networks.motion_head import MotionHead
from cm2ray.networks.plugin_settings import AdaptedSpec, MotionHeadSpec
from cm2ray.networks.swin import VideoSwin

HEAD = MotionHeadSpec(stages=(1, 2), grid=3, steps=2)


@pytest.mark.parametrize("size", [2, 6, 7])
def test_grid_equals_adaptive_average_pooling(size):
    tokens = torch.randn(2, 3, size, size + 1, 4)
    expected = F.adaptive_avg_pool2d(tokens.flatten(0, 1).movedim(-1, 1), 3).movedim(1, -1)
    torch.testing.assert_close(pool_to_grid(tokens, 3).flatten(0, 1), expected)


def test_new_motion_head_leaves_outputs_unchanged():
    weights = VideoSwin(SWIN).state_dict()
    frames = torch.randint(256, (2, 4, 32, 32, 3), dtype=torch.uint8)
    outputs = []
    for head in (None, HEAD):
        torch.manual_seed(0)
        outputs.append(AdaptedSwin(AdaptedSpec(SWIN, None, None, 3, head), [], weights)(frames))
    torch.testing.assert_close(*outputs)


def test_reversing_two_steps_negates_the_motion_heads_outputs():
    torch.manual_seed(0)
    head = randomize(MotionHead(SWIN, HEAD, 3))
    stages = [torch.randn(2, 2, 8, 8, 16), torch.randn(2, 2, 4, 4, 32)]
    first_step_only = head([tokens[:, [0, 0]] for tokens in stages])
    forward = head(stages) - first_step_only
    backward = head([tokens.flip(1) for tokens in stages]) - first_step_only
    assert forward.abs().min() > 1e-3
    torch.testing.assert_close(backward, -forward)


@pytest.mark.parametrize("recipe", ["epic100", "mpiigi", "udiva"])
def test_paper_recipes_have_no_motion_head(recipe):
    assert load_settings(recipe, {"manifest": "m.csv"}).backbone.motion_stages == ()


def test_motion_stages_out_of_range_are_rejected():
    with pytest.raises(UserError, match="distinct numbers from 1 to 4"):
        load_settings("udiva", {"manifest": "m.csv", "backbone.motion_stages": [0]})


def test_ablation_makes_the_chosen_table_and_its_model_keeps_the_head(demo_manifest, tmp_path):
    result = run_cli(
        *("ablate", "cm3t-laptop", f"manifest={demo_manifest}", f"output={tmp_path}"),
        *("modalities=[rgb]", "epochs=1", "clip.frames=3", "clip.size=32"),
        *("backbone.weights=random", "backbone.width=8"),
        *("ablate.seeds=1", "ablate.tables=[tuning]"),
    )
    assert result.returncode == 0, result.stderr
    assert list(json.loads((tmp_path / "ablation.json").read_text())["tables"]) == ["What trains"]
    spec = read_metadata(str(tmp_path / "model")).network.spec
    assert spec.motion_head == MotionHeadSpec(stages=(2,), grid=7, steps=2)
